"""One notebook in one fresh kernel, with a time limit and cold caches."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
import psutil
from nbformat import NotebookNode

from firstbad.errors import SetupError
from firstbad.records import Run
from firstbad.report.notebooks import read_notebook, run_of
from firstbad.report.privacy import Scrubber
from firstbad.sweep import papermill_process
from firstbad.sweep.environments import Environment, cache_folder
from firstbad.sweep.install import Interpreter
from firstbad.sweep.investigations import Investigation
from firstbad.sweep.kernels import helpers_path, write_kernel
from firstbad.sweep.papermill_process import EXECUTED, KERNEL, KERNEL_DIED, PARAMETERS, SOURCE


@dataclass(frozen=True)
class Job:
    investigation: Investigation
    environment: Environment
    parameters: dict[str, Any]
    timeout: float

    @property
    def stem(self) -> str:
        return f"{self.investigation.name}--{self.environment.slug}"

    def stamp(self, run: Run, scrubber: Scrubber) -> Run:
        """Say whose result this is, in a form that can be shared."""
        python = self.environment.python
        return replace(
            run,
            notebook=self.investigation.name,
            title=scrubber.text(self.investigation.title),
            environment=scrubber.text(self.environment.name) if python else self.environment.name,
            parameters=scrubber.json(self.parameters),
            detail=scrubber.text(run.detail),
        )


def execute(job: Job, interpreter: Interpreter, stop: threading.Event) -> tuple[Run, NotebookNode]:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="firstbad-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        notebook = _without_outputs(read_notebook(job.investigation.path))
        nbformat.write(notebook, scratch / SOURCE)
        (scratch / PARAMETERS).write_text(json.dumps(job.parameters))
        write_kernel(scratch, KERNEL, job.environment, interpreter)
        stopped = _run_papermill(job, scratch, stop)
        with contextlib.suppress(SetupError):  # stopped before the first save, or in the middle of one
            notebook = read_notebook(scratch / EXECUTED)

    folders = {
        cache_folder(): "$CACHE",
        helpers_path() / "firstbad": "firstbad",
        interpreter.prefix: "$ENV",
        job.investigation.path.parent: ".",
        scratch: "$TMPDIR",
    }
    scrubber = Scrubber(folders, vocabulary=" ".join(cell.source for cell in notebook.cells))
    notebook = nbformat.from_dict(scrubber.json(notebook))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    paths = {"input_path": job.investigation.path.name, "output_path": f"{job.stem}.ipynb"}
    notebook.metadata.setdefault("papermill", {}).update(paths)
    run = job.stamp(run_of(notebook, job.investigation.path, stopped), scrubber)
    return replace(run, seconds=round(time.monotonic() - started, 1), page=f"{job.stem}.html"), notebook


def _without_outputs(notebook: NotebookNode) -> NotebookNode:
    """A verdict left from an earlier run must not pass for this one's."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _run_papermill(job: Job, scratch: Path, stop: threading.Event) -> str:
    """Returns why the run ended early, or nothing if it did not."""
    # A socket's path is limited to about 100 bytes, which TMPDIR may exceed.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as sockets,
        (scratch / "log").open("w+", errors="replace") as log,
    ):
        variables = {
            "OMP_WAIT_POLICY": "PASSIVE",  # idle threads must not spin on the cores of the other runs
            **os.environ,
            "JUPYTER_PATH": str(scratch),
            "FIRSTBAD_SOCKETS": f"{sockets}/kernel",
            "IPYTHONDIR": str(scratch / "ipython"),
            "TMPDIR": str(scratch),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
            "TRITON_CACHE_DIR": str(scratch / "triton"),
        }
        command = [sys.executable, "-m", papermill_process.__name__, scratch, job.investigation.path.parent]
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=scratch,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        deadline = time.monotonic() + job.timeout
        while process.poll() is None and time.monotonic() < deadline and not stop.wait(0.05):
            pass
        status = process.poll()
        process.kill()
        _kill_processes(variables["FIRSTBAD_SOCKETS"])
        process.wait()
        log.seek(0)
        last_words = log.read().strip().rpartition("\n")[2]
    if status is None:
        return f"The run passed its time limit of {job.timeout:g} s. Allow more with --timeout."
    if status == KERNEL_DIED:
        return "The kernel died (a segfault, an exit, or too little memory). Its page shows how far it got."
    return f"papermill stopped with status {status}: {last_words}" if status else ""


def _kill_processes(marker: str) -> None:
    """Found by an inherited variable, since the children of a dead kernel are no longer in any tree."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FIRSTBAD_SOCKETS") == marker:
                process.kill()
