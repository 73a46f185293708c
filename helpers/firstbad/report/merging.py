"""Runs from several folders and notebooks as one report. Nothing that is read is executed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from firstbad.errors import SetupError
from firstbad.records import Run
from firstbad.report.folder import RESULTS
from firstbad.report.notebook_page import notebook_page
from firstbad.report.notebooks import read_notebook, run_of_plain_papermill, scrubber_for
from firstbad.report.privacy import Scrubber
from firstbad.report.summary import read_report, subject

# A page from elsewhere is shown under the policy of our own pages, whatever it says of itself.
NO_SCRIPTS = """<!doctype html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy"
content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
"""


@dataclass
class Merged:
    staged: Path
    sources: list[list[Run]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def runs(self) -> list[Run]:
        return [run for runs in self.sources for run in runs]

    def add(self, source: Path, out: Path) -> None:
        """Each report in `source` is a source of its own. The one in `out` is about to be replaced."""
        if not source.exists():
            raise SetupError(f"There is no {source}. Give a report's folder, or executed notebooks.")
        files = [x for x in _files_in(source) if x == source or x.resolve() != (out / RESULTS).resolve()]
        if not files:
            self.left_out.append(f"{source} holds no results.json and no notebook.")
        for place, paths in groupby(files, key=lambda x: source if x.suffix == ".ipynb" else x.parent):
            origin = place.resolve().name
            runs: list[Run] = []
            for number, path in enumerate(paths):
                read = self._notebook if path.suffix == ".ipynb" else self._report
                try:
                    runs += read(path, f"{len(self.sources) + 1}.{number}-")
                except SetupError as error:
                    self.left_out.append(str(error))
            # A run that was merged before keeps its origin.
            for origin_of_these, these in groupby(runs, key=lambda run: run.origin or origin):
                bare = re.sub(r" \(\d+\)$", "", origin_of_these)
                is_numbered_here = any(run.origin == bare for run in runs)  # and not by its folder's name
                self._keep(list(these), bare if is_numbered_here else origin_of_these)

    def check_loses_nothing(self, out: Path) -> None:
        """An earlier merge in `out` may be the last copy of a report whose own folder is gone."""
        origins = {run.origin for run in read_report(out / RESULTS)} if (out / RESULTS).is_file() else set()
        if lost := ", ".join(sorted(origins - {"", *(run.origin for run in self.runs)})):
            raise SetupError(f"{out} holds runs from {lost}, which these sources lack. Choose another --out.")

    def _keep(self, runs: list[Run], name: str) -> None:
        """A report counts once, even if it also comes inside a merged one. Two of one name get numbers."""
        taken = {source[0].origin: source for source in self.sources}
        for origin in (name if number == 1 else f"{name} ({number})" for number in count(1)):
            if origin not in taken:
                self.sources.append([replace(run, origin=origin) for run in runs])
                return
            if list(map(_result, taken[origin])) == list(map(_result, runs)):
                for page in (self.staged / run.page for run in runs if run.page):
                    page.unlink(missing_ok=True)
                    page.with_suffix(".ipynb").unlink(missing_ok=True)
                return

    def _report(self, path: Path, prefix: str) -> list[Run]:
        runs = []
        for run in read_report(path):
            page = path.parent / Path(run.page or "").name
            if has_page := page.suffix == ".html" and page.is_file() and not page.is_symlink():
                (self.staged / f"{prefix}{page.name}").write_bytes(NO_SCRIPTS.encode() + page.read_bytes())
                if (notebook := page.with_suffix(".ipynb")).is_file() and not notebook.is_symlink():
                    (self.staged / f"{prefix}{notebook.name}").write_bytes(notebook.read_bytes())
            runs.append(replace(run, page=f"{prefix}{page.name}" if has_page else None))
        return runs

    def _notebook(self, path: Path, prefix: str) -> list[Run]:
        notebook = read_notebook(path)
        notebook = nbformat.from_dict(scrubber_for(notebook, {path.resolve().parent: "."}).json(notebook))
        try:
            run = replace(run_of_plain_papermill(notebook, path), page=f"{prefix}{path.stem}.html")
            page = notebook_page(notebook, run, _picture_folders(notebook, path))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"{path} cannot be read as an executed notebook ({error!r}).") from error
        (self.staged / str(run.page)).write_text(page, encoding="utf-8")
        return [run]

    def notes(self) -> list[str]:
        return [Scrubber().text(each) for each in self.left_out]


def _result(run: Run) -> str:
    return repr(replace(run, origin="", page=None))  # as text, since NaN is not equal to itself


def _picture_folders(notebook: NotebookNode, path: Path) -> list[Path]:
    """Its own folder, and that of the notebook which papermill ran if it lies under the current one."""
    source = Path(notebook.metadata.get("papermill", {}).get("input_path") or path).resolve()
    return [path.parent, source.parent] if source.is_relative_to(Path.cwd()) else [path.parent]


def _files_in(source: Path) -> Iterator[Path]:
    if not source.is_dir():
        yield source
    elif (source / RESULTS).exists():
        yield source / RESULTS
    else:
        for child in sorted(source.iterdir()):
            if not child.name.startswith(".") and (
                child.suffix == ".ipynb" or child.is_dir() and not child.is_symlink()
            ):
                yield from _files_in(child)


def changes(sources: Sequence[Sequence[Run]]) -> list[tuple[Run, Run]]:
    """Runs of one notebook and parameters, in the same environment or on the same release, that differ."""
    pairs = []
    latest: dict[tuple[str, ...], tuple[int, Run]] = {}
    for number, runs in enumerate(sources):
        for run in runs:
            alike = [latest[key] for key in _identities(run) if key in latest]
            _, earlier = max(alike, key=lambda each: each[0], default=(0, None))
            if earlier and (earlier.outcome, earlier.fix_verified) != (run.outcome, run.fix_verified):
                pairs.append((earlier, run))
        latest |= {key: (number, run) for run in runs for key in _identities(run)}
    return pairs


def _identities(run: Run) -> list[tuple[str, ...]]:
    same = run.notebook, repr(sorted(run.parameters.items())), run.evidence or "", run.hardware.get("gpu", "")
    return [(*same[:2], same[3], "environment", run.environment), (*same, "release", subject(run))]
