"""A sweep in the terminal."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from firstbad.records import Outcome, Run
from firstbad.report.folder import Preview
from firstbad.report.pictures import swept
from firstbad.report.style import COLOURS, text_colour
from firstbad.report.summary import by_notebook, fix_words, subject
from firstbad.sweep.store import Job


def console() -> Console:
    """Names and error messages are text, never rich's markup. A log file has no width to wrap at."""
    width = None if Console().is_terminal else 200
    return Console(markup=False, highlight=False, emoji=False, width=width)


def _badge(outcome: Outcome) -> Text:
    return Text(outcome, style=f"bold {text_colour(outcome)} on {COLOURS[outcome]}")


class SweepProgress(Progress):
    def __init__(self, total: int | None, preview: Preview) -> None:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        super().__init__(*columns, console=console(), transient=True)
        self._total, self._ended, self._preview = total, 0, preview
        self._lines: dict[str, TaskID] = {}
        count = f"{total} run{'' if total == 1 else 's'}. " if total else ""
        self.console.print(f"{count}Environments are built on first use.")
        self.console.print(f"Results so far: {preview.index.absolute()}", soft_wrap=True)

    def started(self, job: Job, doing: str) -> None:
        if job.stem not in self._lines:
            self._lines[job.stem] = self.add_task("")
        self.update(
            self._lines[job.stem], description=f"{doing} {job.investigation.name} in {job.environment.name}"
        )

    def ended(self, job: Job, run: Run) -> None:
        if job.stem in self._lines:
            self.remove_task(self._lines.pop(job.stem))
        self._ended += 1
        self._preview.add(run, self._total)
        took = " (reused)" if run.reused else f" ({run.seconds:.0f} s)" if run.seconds else ""
        line = (
            f"[{self._ended}/{self._total}] " if self._total else "",
            _badge(run.outcome),
            f" {run.notebook} in {run.environment}{took}",
        )
        self.console.print(Text.assemble(*line))


def print_runs(runs: Sequence[Run]) -> None:
    headers = ("notebook", "release", "outcome", "evidence", "error", "fix")
    table = Table(
        *(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for name, group in by_notebook(runs).items():
        for run in group:
            error = "" if run.error is None else f"{run.error:.2g}"
            fix = fix_words(run).removeprefix("fix ")
            point = "".join(f" {key}={run.parameters.get(key)}" for key in swept(group))
            table.add_row(name + point, subject(run), _badge(run.outcome), run.evidence or "", error, fix)
            if part := run.real_part:
                table.add_row("", f"↳ {part['release']}", _badge(part["outcome"]), "live")  # type: ignore[arg-type]
    console().print(table)
    for outcome, detail in dict.fromkeys((run.outcome, run.detail) for run in runs):
        if outcome in ("error", "skipped"):
            console().print(f"{outcome}: " + re.sub(r"[\x00-\x1f\x7f]", " ", detail), soft_wrap=True)
