"""Finished runs, kept so that an unchanged one is never made twice."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from firstbad import workbook
from firstbad.records import Run, check_format, write_json
from firstbad.sweep.environments import cache_folder, digest
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.job import Job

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
