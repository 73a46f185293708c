"""Notebooks × environments, in parallel. One failed run does not stop the others."""

import os
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from firstbad.errors import NO_COMPILER, SetupError
from firstbad.records import Run
from firstbad.report.pages import notebook_page
from firstbad.report.privacy import Scrubber
from firstbad.sweep.environments import Environment, cache_folder
from firstbad.sweep.execute import Job, execute
from firstbad.sweep.gpu import gpu
from firstbad.sweep.install import Interpreter, prepare


def sweep(
    jobs: Sequence[Job],
    staged: Path,
    workers: int,
    on_start: Callable[[Job, str], None],
    on_end: Callable[[Job, Run], None],
) -> list[Run]:
    """Run every job, and write each executed notebook and its page into `staged`."""
    stop, runs = threading.Event(), {}
    installer, pool = ThreadPoolExecutor(1), ThreadPoolExecutor(workers)
    installs: dict[Environment, Future[Interpreter]] = {}

    def work(job: Job) -> tuple[Run, NotebookNode | None]:
        if obstacle := _obstacle(job):
            return job.stamp(obstacle, Scrubber()), None
        try:
            on_start(job, "installing")
            interpreter = installs[job.environment].result()
            on_start(job, "running")
            return execute(job, interpreter, stop)
        except (SetupError, OSError) as error:
            return job.stamp(Run("error", str(error)), Scrubber({cache_folder(): "$CACHE"})), None

    try:
        # One install at a time, ahead of the runs: they wait on the network, and the runs on the cores.
        for job in jobs:
            if job.environment not in installs and not _obstacle(job):
                installs[job.environment] = installer.submit(prepare, job.environment)
        futures = {pool.submit(work, job): index for index, job in enumerate(jobs)}
        for future in as_completed(futures):
            index = futures.pop(future)
            run, notebook = future.result()
            if notebook is not None:
                nbformat.write(notebook, staged / f"{jobs[index].stem}.ipynb")
                (staged / f"{jobs[index].stem}.html").write_text(
                    notebook_page(notebook, run), encoding="utf-8"
                )
            runs[index] = run
            on_end(jobs[index], run)
    finally:
        stop.set()
        installer.shutdown(wait=False, cancel_futures=True)
        pool.shutdown(cancel_futures=True)
    return [runs[index] for index in range(len(jobs))]


def _obstacle(job: Job) -> Run | None:
    """Why it is not worth installing anything."""
    if job.environment.needs_gpu and not gpu():
        return Run("skipped", "This environment needs an NVIDIA GPU, and this machine has none.")
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    return (
        Run("error", NO_COMPILER) if job.investigation.needs_compiler and not shutil.which(compiler) else None
    )
