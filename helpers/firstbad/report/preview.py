"""The results so far, in the report's folder, while a sweep runs."""

import contextlib
import shutil
from pathlib import Path
from typing import Self

from firstbad.errors import SetupError
from firstbad.records import Run, json_text
from firstbad.report import folder, summary
from firstbad.report.html import render
from firstbad.workbook import unused_folder


class Preview:
    """An earlier report stays whole until the sweep ends, so the preview then goes in a folder inside it."""

    def __init__(self, staged: Path, out: Path) -> None:
        self.has_earlier_report = bool(folder.earlier_files(out))
        self.index = (unused_folder(out, "running") if self.has_earlier_report else out) / folder.INDEX
        self._staged = staged
        self._runs: list[Run] = []
        self._shown = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_earlier_report:
            shutil.rmtree(self.index.parent, ignore_errors=True)

    def add(self, run: Run, total: int | None) -> None:
        self._runs.append(run)
        if run.reused or not run.page:
            return  # these come by the thousand in a moment, so they wait for the next that really ran
        with contextlib.suppress(OSError, SetupError):  # the sweep goes on, and its end will name the cause
            folder.add(self._new_files(total), self.index.parent)
            self._shown = len(self._runs)

    def _new_files(self, total: int | None) -> dict[str, bytes]:
        pages = [self._staged / run.page for run in self._runs[self._shown :] if run.page]
        paths = [page.with_suffix(kind) for page in pages for kind in (".html", ".ipynb")]
        # It has no plots, since drawing them after each run would take a core from the runs.
        index = render(
            "preview.html", runs=self._runs, total=total, summary=summary, fix_words=summary.fix_words
        )
        return {
            **{path.name: path.read_bytes() for path in paths},
            folder.INDEX: index.encode(),
            folder.RESULTS: json_text(runs=[run.to_json() for run in self._runs], finished=False).encode(),
        }
