"""One notebook in one fresh kernel, with a time limit and cold caches."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import nbformat
import psutil
from nbformat import NotebookNode

from firstbad import workbook
from firstbad.errors import SetupError
from firstbad.judge.leaves import leaves
from firstbad.report.notebook_page import notebook_page, pictures_in
from firstbad.report.notebooks import read_notebook, run_of, scrubber_for
from firstbad.sweep import papermill_process
from firstbad.sweep.environments import cache_folder
from firstbad.sweep.interpreter import Interpreter, helpers_path, write_kernel
from firstbad.sweep.papermill_process import EXECUTED, KERNEL, KERNEL_DIED, PARAMETERS, SOURCE
from firstbad.sweep.store import Job, Result, stamp_of

RENDERING = threading.Lock()  # nbconvert's exporter is shared
NOT_THE_USERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/", "/lib/", "/run/")


class Stop(Protocol):
    def is_set(self) -> bool: ...


def execute(job: Job, interpreter: Interpreter, stop: Stop) -> Result:
    started, source = time.monotonic(), job.investigation.path
    with tempfile.TemporaryDirectory(prefix="firstbad-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        notebook = _without_outputs(nbformat.reads(job.investigation.text, as_version=4))
        nbformat.write(notebook, scratch / SOURCE)
        (scratch / PARAMETERS).write_text(json.dumps(job.parameters))
        write_kernel(scratch, KERNEL, job.environment, interpreter)
        (startup := scratch / "ipython/profile_default/startup").mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("kernel_startup.py"), startup)
        stopped = _run_papermill(job, scratch, stop)
        with contextlib.suppress(SetupError):  # stopped before the first save, or in the middle of one
            notebook = read_notebook(scratch / EXECUTED)
        read = _files_read(job, interpreter, scratch)

    folders = {
        job.home: "~",
        cache_folder(): "$CACHE",
        helpers_path() / "firstbad": "firstbad",
        interpreter.prefix: "$ENV",
        source.parent: ".",
        scratch: "$TMPDIR",
    }
    scrubber = scrubber_for(notebook, folders)
    notebook = nbformat.from_dict(scrubber.json(notebook))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    paths = {"input_path": source.name, "output_path": f"{job.stem}.ipynb"}
    notebook.metadata.setdefault("papermill", {}).update(paths)
    run = job.stamp(run_of(notebook, source, stopped), scrubber)
    run = replace(run, seconds=round(time.monotonic() - started, 1), page=f"{job.stem}.html")
    beside = [source.parent, *([workbook.root()] if source.is_relative_to(workbook.root()) else [])]
    with RENDERING:
        read |= {str(path): stamp_of(str(path)) for path in pictures_in(notebook, beside)}
        return Result(run, nbformat.writes(notebook), notebook_page(notebook, run, beside), read)


def _files_read(job: Job, interpreter: Interpreter, scratch: Path) -> dict[str, str]:
    """The user's own files that the run depends on. The key of a stored result covers the rest."""
    listing = scratch / "read"
    opened = os.fsdecode(listing.read_bytes()).split("\0")[:-1] if listing.exists() else []
    # C++ readers, such as ONNX Runtime's, pass the kernel's list by. A parameter may name their files.
    values = (
        leaf for leaf in leaves(job.parameters).values() if isinstance(leaf, str) and 0 < len(leaf) < 256
    )
    named = [job.investigation.path.parent / os.path.expanduser(each) for each in values]  # noqa: PTH111
    covered = (scratch, cache_folder(), interpreter.prefix, workbook.PACKAGE, Path(sys.base_prefix))
    ignored = (*NOT_THE_USERS, *(f"{folder}/" for folder in covered))
    paths = [
        x for x in opened if not x.startswith(ignored) and not re.search(r"/lib/python3|\.pyc$|/\.cache/", x)
    ]
    return {path: stamp_of(path) for path in (*paths, *map(str, named)) if not os.path.isdir(path)}  # noqa: PTH112


def _without_outputs(notebook: NotebookNode) -> NotebookNode:
    """A verdict left from an earlier run must not pass for this one's."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    return notebook


def _run_papermill(job: Job, scratch: Path, stop: Stop) -> str:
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
            "FIRSTBAD_READ": str(scratch / "read"),
            "IPYTHONDIR": str(scratch / "ipython"),
            "TMPDIR": str(scratch),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
            "TRITON_CACHE_DIR": str(scratch / "triton"),
        }
        folder = job.investigation.path.parent  # a worker on another machine does not have it
        command = [
            sys.executable,
            "-m",
            papermill_process.__name__,
            scratch,
            folder if folder.is_dir() else scratch,
        ]
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=scratch,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            broken_limit = _wait(process, job, stop)
        finally:
            process.kill()
            papermill_process.kill_run(variables["FIRSTBAD_SOCKETS"])
            process.communicate()
        log.seek(0)
        last_words = log.read().strip().rpartition("\n")[2]
    if broken_limit or process.returncode == 0:
        return broken_limit
    if process.returncode == KERNEL_DIED:
        return "The kernel died (a segfault, an exit, or too little memory). Its page shows how far it got."
    return f"papermill stopped with status {process.returncode}: {last_words}"


def _wait(process: "subprocess.Popen[bytes]", job: Job, stop: Stop) -> str:
    limits, started = job.limits, time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.25)
            return ""
        if stop.is_set():
            return "The sweep was stopped."
        if time.monotonic() - started > limits.seconds:
            return f"The run passed its time limit of {limits.seconds:g} s. Allow more with --timeout."
        if limits.gibibytes and _memory_of(process.pid) > limits.gibibytes * 2**30:
            return f"The run passed its memory limit of {limits.gibibytes:g} GiB. Allow more with --memory."


def _memory_of(pid: int) -> int:
    """Pages that forks share count once."""
    with contextlib.suppress(psutil.Error):
        sizes = [each.memory_full_info() for each in psutil.Process(pid).children(recursive=True)]
        return sum(getattr(size, "pss", size.uss) for size in sizes)
    return 0
