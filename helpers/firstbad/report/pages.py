"""The pages of a sweep's report."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from markupsafe import Markup
from nbformat import NotebookNode

from firstbad.records import MEANINGS, Run
from firstbad.report import pictures, summary
from firstbad.report.html import render


def index_page(
    runs: Sequence[Run], changes: Sequence[tuple[Run, Run]] = (), left_out: Sequence[str] = ()
) -> str:
    shown = {"runs": runs, "changes": changes, "left_out": left_out}
    return render(
        "index.html",
        **shown,
        summary=summary,
        pictures=pictures,
        fix_words=summary.fix_words,
        meanings=MEANINGS,
    )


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
