"""Runs from several folders and notebooks as one report. Nothing that is read is executed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import nbformat

from firstbad.errors import SetupError
from firstbad.records import Run, read_results
from firstbad.report.folder import RESULTS
from firstbad.report.notebooks import read_notebook, run_of_plain_papermill, scrubber_for
from firstbad.report.pages import notebook_page
from firstbad.report.privacy import Scrubber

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

    def add(self, source: Path) -> None:
        if not source.exists():
            raise SetupError(f"There is no {source}. Give a report's folder, or executed notebooks.")
        origin = source.resolve().parent.name if source.name == RESULTS else source.resolve().name
        if any(run.origin == origin for run in self.runs):
            origin += f" ({len(self.sources) + 1})"
        runs: list[Run] = []
        files = list(_files_in(source))
        if not files:
            self.left_out.append(f"{source} holds no results.json and no notebook.")
        for number, path in enumerate(files):
            prefix = f"{len(self.sources) + 1}.{number}-"
            try:
                runs += (
                    self._notebook(path, prefix) if path.suffix == ".ipynb" else self._report(path, prefix)
                )
            except SetupError as error:
                self.left_out.append(str(error))
        self.sources.append([replace(run, origin=origin) for run in runs])

    def _report(self, path: Path, prefix: str) -> list[Run]:
        runs = []
        for run in read_results(path):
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
            page = notebook_page(notebook, run)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SetupError(f"{path} cannot be read as an executed notebook ({error!r}).") from error
        (self.staged / str(run.page)).write_text(page, encoding="utf-8")
        return [run]

    def notes(self) -> list[str]:
        return [Scrubber().text(each) for each in self.left_out]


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
    for before, after in pairwise(filter(None, sources)):
        known = {key: run for run in before for key in _identities(run)}
        for run in after:
            earlier = next((known[key] for key in _identities(run) if key in known), None)
            if earlier and (earlier.outcome, earlier.fix_verified) != (run.outcome, run.fix_verified):
                pairs.append((earlier, run))
    return pairs


def _identities(run: Run) -> list[tuple[str, ...]]:
    same = run.notebook, repr(sorted(run.parameters.items())), run.evidence or "", run.hardware.get("gpu", "")
    return [(*same[:2], same[3], "environment", run.environment), (*same, "release", run.release)]
