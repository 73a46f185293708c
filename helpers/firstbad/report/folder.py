"""A sweep's report in its folder: its first page, and the preview while it runs."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from filelock import FileLock

from firstbad.errors import SetupError
from firstbad.records import MEANINGS, Run, json_text, read_results, write_json
from firstbad.report import pictures, summary
from firstbad.report.grid import tiles
from firstbad.report.pages import render
from firstbad.workbook import unused_folder

RESULTS, INDEX = "results.json", "index.html"
OURS = ".firstbad"  # holds the list of the files that firstbad wrote, its lock, and those on their way in


def earlier_files(out: Path) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        names += json.loads((out / OURS / "files.json").read_bytes())
    if (out / RESULTS).exists():  # a report that was mailed may have lost its hidden folder
        try:
            pages = [Path(run.page) for run in read_results(out / RESULTS) if run.page]
        except SetupError as error:
            raise SetupError(f"{error} Choose another --out.") from error
        names += [
            INDEX,
            RESULTS,
            *(page.with_suffix(kind).name for page in pages for kind in (".html", ".ipynb")),
        ]
    return [name for name in dict.fromkeys(Path(name).name for name in names) if (out / name).is_file()]


def check_writable(out: Path, names: Iterable[str]) -> None:
    """Refuse before any work is done."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise SetupError(f"Cannot write to {out} ({error.strerror}). Choose another --out.") from error
    # In this order, since another sweep claims a name before it writes the file.
    present, ours = [name for name in (*names, INDEX) if (out / name).exists()], set(earlier_files(out))
    for name in present:
        if name not in ours:
            raise SetupError(
                f"{out / name} is not part of a firstbad report. Move it, or choose another --out."
            )


def publish(runs: Sequence[Run], index: str, staged: Path, out: Path, keep: bool = True) -> Path | None:
    """Replace the report in `out`. After an error, `keep` the earlier one, in the folder returned."""
    (staged / INDEX).write_text(index, encoding="utf-8")
    write_json(staged / RESULTS, runs=[run.to_json() for run in runs])
    names = sorted((path.name for path in staged.iterdir()), key=lambda name: name in (INDEX, RESULTS))
    check_writable(out, names)
    incoming = out / OURS / "incoming"
    with FileLock(out / OURS / "lock"):
        earlier, kept = earlier_files(out), None
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            # Everything is on the destination's disk before anything is replaced, in case that disk fills up.
            shutil.copytree(staged, incoming)
            if keep and earlier and any(run.outcome == "error" for run in runs):
                (kept := unused_folder(out, "earlier")).mkdir()
                for name in earlier:
                    shutil.copy2(out / name, kept / name)
            _claim(out, [*earlier, *names])  # first, so that a sweep killed from here on can carry on
            for name in names:
                (incoming / name).replace(out / name)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
        for name in set(earlier) - set(names):
            (out / name).unlink()
        _claim(out, names)
    return kept


def add(files: Mapping[str, bytes], out: Path) -> None:
    """Add to the report in `out`. A reader never sees half a file."""
    check_writable(out, files)
    with FileLock(out / OURS / "lock"):
        _claim(out, list(dict.fromkeys([*earlier_files(out), *files])))
        for name, content in files.items():
            (out / OURS / "part").write_bytes(content)
            (out / OURS / "part").replace(out / name)


def _claim(out: Path, names: list[str]) -> None:
    (out / OURS / "files.part").write_text(json.dumps(names))
    (out / OURS / "files.part").replace(out / OURS / "files.json")


# The pages of a sweep's report.


def index_page(
    runs: Sequence[Run], changes: Sequence[tuple[Run, Run]] = (), left_out: Sequence[str] = ()
) -> str:
    shown = {"runs": runs, "changes": changes, "left_out": left_out}
    return render(
        "index.html",
        **shown,
        summary=summary,
        pictures=pictures,
        tiles=tiles,
        meanings=MEANINGS,
    )


# The results so far, in the report's folder, while a sweep runs.


class Preview:
    """An earlier report stays whole until the sweep ends, so the preview then goes in a folder inside it."""

    def __init__(self, staged: Path, out: Path) -> None:
        self.has_earlier_report = bool(earlier_files(out))
        self.index = (unused_folder(out, "running") if self.has_earlier_report else out) / INDEX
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
            add(self._new_files(total), self.index.parent)
            self._shown = len(self._runs)

    def _new_files(self, total: int | None) -> dict[str, bytes]:
        pages = [self._staged / run.page for run in self._runs[self._shown :] if run.page]
        paths = [page.with_suffix(kind) for page in pages for kind in (".html", ".ipynb")]
        # It has no plots, since drawing them after each run would take a core from the runs.
        index = render("preview.html", runs=self._runs, total=total, summary=summary)
        return {
            **{path.name: path.read_bytes() for path in paths},
            INDEX: index.encode(),
            RESULTS: json_text(runs=[run.to_json() for run in self._runs], finished=False).encode(),
        }
