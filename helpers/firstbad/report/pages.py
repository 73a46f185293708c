"""Self-contained HTML: no script, and nothing that loads from elsewhere."""

from base64 import b64encode
from collections.abc import Sequence
from datetime import date
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from nbformat import NotebookNode
from pygments.formatters import HtmlFormatter

from firstbad.records import MEANINGS, Run
from firstbad.report import summary
from firstbad.report.plots import Plot
from firstbad.report.style import badge


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("firstbad.report"), autoescape=True, undefined=StrictUndefined
    )
    templates.filters["badge"] = lambda outcome: Markup(badge(outcome))
    templates.filters["number"] = lambda value: "" if value is None else f"{value:.2g}"
    templates.filters["picture"] = _data_address
    templates.globals["code_style"] = Markup(HtmlFormatter(style="friendly").get_style_defs(".highlight"))
    return templates


def _data_address(figure: Plot) -> str:
    return "data:image/png;base64," + b64encode(figure.png(dpi=150)).decode()


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(today=date.today(), **values)


def index_page(runs: Sequence[Run]) -> str:
    return render("index.html", runs=runs, summary=summary, meanings=MEANINGS)


@cache
def _exporter() -> Any:
    from nbconvert import HTMLExporter

    return HTMLExporter(
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )


def notebook_page(notebook: NotebookNode, run: Run) -> str:
    body, _ = _exporter().from_notebook_node(notebook)
    return render("notebook.html", run=run, body=Markup(body), summary=summary)
