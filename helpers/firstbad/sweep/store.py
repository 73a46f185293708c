"""A job, and the finished runs that are kept so that an unchanged job is never run twice."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from firstbad import workbook
from firstbad.records import Run, check_format, write_json
from firstbad.report.privacy import Scrubber
from firstbad.sweep.environments import Environment, cache_folder, digest
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.investigations import Investigation


@dataclass(frozen=True)
class Limits:
    seconds: float = 900
    gibibytes: float | None = None


@dataclass(frozen=True)
class Job:
    investigation: Investigation
    environment: Environment
    parameters: dict[str, Any]
    limits: Limits = Limits()
    in_a_grid: bool = False
    force: bool = False
    home: Path = field(default_factory=Path.home)  # the sender's, which a worker must hide too

    @property
    def stem(self) -> str:
        point = f"--{digest(sorted(self.parameters.items()))[:8]}" if self.in_a_grid else ""
        return f"{self.investigation.name}--{self.environment.slug}{point}"

    @property
    def needs_gpu(self) -> bool:
        return self.environment.needs_gpu or str(self.parameters.get("device")).startswith("cuda")

    def stamp(self, run: Run, scrubber: Scrubber | None = None) -> Run:
        """Say whose result this is, in a form that can be shared."""
        scrubber, python = scrubber or Scrubber({self.home: "~"}), self.environment.python
        return replace(
            run,
            notebook=self.investigation.name,
            title=scrubber.text(self.investigation.title),
            environment=scrubber.text(self.environment.name) if python else self.environment.name,
            parameters=scrubber.json(self.parameters),
            detail=scrubber.text(run.detail),
        )


# Finished runs, kept so that an unchanged one is never made twice.

RUN, NOTEBOOK, PAGE = "run.json", "notebook.ipynb", "page.html"


@dataclass(frozen=True)
class Result:
    run: Run
    notebook: str = ""  # executed, and as a page; both empty if it never started
    page: str = ""
    read: dict[str, str] = field(default_factory=dict)  # the user's files that it used, with their stamps


@cache
def helpers_digest() -> str:
    quoted = (workbook.bundled() / "data" / "quoted").glob("*")
    sources = (x for x in workbook.PACKAGE.rglob("*") if x.suffix in (".py", ".html", ".jinja"))
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in (*sorted(sources), *sorted(quoted)))
    ).hexdigest()


def stamp_of(path: str) -> str:
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return "absent"
    return f"{found.st_size} {found.st_mtime_ns}"


def _folder(job: Job, interpreter: Interpreter) -> Path:
    notebook = job.investigation
    subject = notebook.text, str(notebook.path), job.stem, sorted(job.parameters.items())
    return cache_folder() / "results" / (digest(subject, helpers_digest()) + interpreter.fingerprint())


def recall(job: Job, interpreter: Interpreter) -> Result | None:
    folder = _folder(job, interpreter)
    with contextlib.suppress(OSError, ValueError, KeyError):  # none, or a damaged one: run it again
        stored = check_format(json.loads((folder / RUN).read_bytes()), folder / RUN)
        if all(stamp_of(path) == stamp for path, stamp in stored["read"].items()):
            texts = ((folder / name).read_text(encoding="utf-8") for name in (NOTEBOOK, PAGE))
            return Result(replace(Run.from_json(stored["run"]), reused=True), *texts)  # type: ignore[arg-type]
    return None


def keep(job: Job, interpreter: Interpreter, result: Result) -> None:
    """It appears whole or not at all. An error may pass, so it only clears what was there."""
    folder = _folder(job, interpreter)
    shutil.rmtree(folder, ignore_errors=True)
    if result.run.outcome == "error":
        return
    with contextlib.suppress(OSError):  # a full disk, or another sweep was first
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".part-") as name:
            part = Path(name)
            write_json(part / RUN, run=result.run.to_json(), read=result.read)
            (part / NOTEBOOK).write_text(result.notebook, encoding="utf-8")
            (part / PAGE).write_text(result.page, encoding="utf-8")
            part.rename(folder)
