"""The pages of a sweep's report."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from markupsafe import Markup
from nbformat import NotebookNode

from firstbad.records import MEANINGS, Run
from firstbad.report import summary
from firstbad.report.html import render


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
