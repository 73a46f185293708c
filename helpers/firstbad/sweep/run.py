"""Notebooks × environments, in parallel. One failed run does not stop the others."""

import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from firstbad.errors import NO_COMPILER, SetupError
from firstbad.records import Run
from firstbad.report.privacy import Scrubber
from firstbad.sweep import store
from firstbad.sweep.environments import Environment, cache_folder
from firstbad.sweep.execute import Stop, execute
from firstbad.sweep.gpu import gpu
from firstbad.sweep.install import prepare
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.job import Job
from firstbad.sweep.store import Result
from firstbad.sweep.torch_build import torch_build


class Progress(Protocol):
    def started(self, job: Job, doing: str) -> None: ...

    def ended(self, job: Job, run: Run) -> None: ...


class Machines(Protocol):
    def results(self, jobs: Sequence[Job], progress: Progress) -> Iterator[tuple[int, Result]]:
        """Each job's index and result, as it ends. Closing the iterator stops the rest."""


def sweep(jobs: Sequence[Job], staged: Path, machines: Machines, progress: Progress) -> list[Run]:
    """Run every job, and write each executed notebook and its page into `staged`."""
    runs = {}
    with closing(machines.results(jobs, progress)) as results:  # type: ignore[type-var]
        for index, result in results:
            if result.page:
                (staged / f"{jobs[index].stem}.ipynb").write_text(result.notebook, encoding="utf-8")
                (staged / f"{jobs[index].stem}.html").write_text(result.page, encoding="utf-8")
            runs[index] = result.run
            progress.ended(jobs[index], result.run)
    return [runs[index] for index in range(len(jobs))]


def perform(job: Job, stop: Stop, install: Callable[[Environment], Interpreter] = prepare) -> Result:
    """One job on this machine, from the install to the store."""
    if obstacle := _obstacle(job):
        return Result(job.stamp(obstacle))
    try:
        interpreter = install(job.environment)
        if not job.force and (earlier := store.recall(job, interpreter)):
            return earlier
        result = execute(job, interpreter, stop)
        if not stop.is_set():
            if "torch" in result.run.versions:
                built = torch_build(job.environment, interpreter)
                run = replace(result.run, torch_source=built.source, instruction_set=built.instruction_set)
                result = replace(result, run=run)
            store.keep(job, interpreter, result)
    except (SetupError, OSError) as error:
        return Result(job.stamp(Run("error", str(error)), Scrubber({cache_folder(): "$CACHE"})))
    return result


def _obstacle(job: Job) -> Run | None:
    """Why it is not worth installing anything."""
    if job.needs_gpu and not gpu():
        return Run("skipped", "This run needs an NVIDIA GPU, and this machine has none.")
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    return (
        Run("error", NO_COMPILER) if job.investigation.needs_compiler and not shutil.which(compiler) else None
    )


@dataclass(frozen=True)
class ThisMachine:
    workers: int

    def results(self, jobs: Sequence[Job], progress: Progress) -> Iterator[tuple[int, Result]]:
        stop, installer, pool = threading.Event(), ThreadPoolExecutor(1), ThreadPoolExecutor(self.workers)
        installs: dict[Environment, Future[Interpreter]] = {}

        def work(job: Job) -> Result:
            def installed(environment: Environment) -> Interpreter:
                progress.started(job, "installing")
                interpreter = installs[environment].result()
                progress.started(job, "running")
                return interpreter

            return perform(job, stop, installed)

        try:
            # One install at a time, ahead of the runs: they wait on the network, and the runs on the cores.
            for job in jobs:
                if job.environment not in installs and not _obstacle(job):
                    installs[job.environment] = installer.submit(prepare, job.environment)
            futures = {pool.submit(work, job): index for index, job in enumerate(jobs)}
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        finally:
            stop.set()
            installer.shutdown(wait=False, cancel_futures=True)
            pool.shutdown(cancel_futures=True)
