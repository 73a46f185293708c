"""Self-contained HTML, with no script and nothing that loads from elsewhere."""

from base64 import b64encode
from datetime import date
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from firstbad.report.plots import Plot
from firstbad.report.style import CODE_STYLE, badge, banner, highlighted, prose

# Pixels to the inch of a plot. One that would be drawn smaller cannot be read, and scrolls in its box.
USUAL_SCALE, SMALLEST_SCALE = 100, 66


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("firstbad.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["badge"] = lambda outcome: Markup(badge(outcome))
    templates.filters["banner"] = lambda outcome, text: Markup(banner(outcome, text))
    templates.filters["code"] = lambda source: Markup(highlighted(source, to_copy=True))
    templates.filters["prose"] = lambda text: Markup(prose(text))
    templates.filters["number"] = lambda value: "" if value is None else f"{value:.2g}"
    templates.filters["picture"] = _picture
    templates.globals["code_style"] = Markup(HtmlFormatter(style=CODE_STYLE).get_style_defs(".highlight"))
    return templates


def _picture(figure: Plot, description: str) -> Markup:
    inches = figure.get_figwidth()
    look = f"width:{inches * USUAL_SCALE:.0f}px;max-width:100%;min-width:{inches * SMALLEST_SCALE:.0f}px"
    image = '<img src="data:image/png;base64,{}" style="{}" alt="{}">'
    box = Markup(f'<div class="plot" style="overflow-x:auto">{image}</div>')
    return box.format(b64encode(figure.png(dpi=170)).decode(), look, description)


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(today=date.today(), **values)
