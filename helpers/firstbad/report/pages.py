"""Self-contained HTML, with no script and nothing that loads from elsewhere."""

from base64 import b64encode
from datetime import date
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from firstbad.report.plots import Plot
from firstbad.report.style import badge, banner, highlighted


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("firstbad.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["badge"] = lambda outcome: Markup(badge(outcome))
    templates.filters["banner"] = lambda outcome, text: Markup(banner(outcome, text))
    templates.filters["code"] = lambda source: Markup(highlighted(source))
    templates.filters["number"] = lambda value: "" if value is None else f"{value:.2g}"
    templates.filters["picture"] = _data_address
    templates.globals["code_style"] = Markup(HtmlFormatter(style="friendly").get_style_defs(".highlight"))
    return templates


def _data_address(figure: Plot) -> str:
    return "data:image/png;base64," + b64encode(figure.png(dpi=150)).decode()


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(today=date.today(), **values)
