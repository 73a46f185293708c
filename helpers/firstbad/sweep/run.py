"""Notebooks × environments, in parallel. One failed run does not stop the others."""

import contextlib
import os
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from firstbad.errors import NO_COMPILER, SetupError, not_installed
from firstbad.records import Outcome, Run
from firstbad.report.privacy import Scrubber
from firstbad.sweep import store
from firstbad.sweep.environments import WORKBENCH, Environment, cache_folder
from firstbad.sweep.execute import Stop, execute
from firstbad.sweep.install import prepare, torch_build
from firstbad.sweep.interpreter import Interpreter, gpu
from firstbad.sweep.store import Job, Result, helpers_digest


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


# The same sweep on Dask workers. Each builds its own environments, and shares no folder with the client.

PATIENCE = 60  # seconds to wait for a worker that is gone to come back


def perform_on_a_worker(job: Job, helpers: str, stop_name: str) -> Result:
    from distributed import Event

    if helpers != helpers_digest():
        return _no_result(
            job, "error", "A worker has another firstbad than this one. Install the same on each."
        )
    if job.environment.python and job.environment.name == WORKBENCH.name:
        job = replace(job, environment=WORKBENCH)  # this worker's, which may be at another path
    return perform(job, Event(stop_name))


def _no_result(job: Job, outcome: Outcome, reason: str) -> Result:
    return Result(job.stamp(Run(outcome, reason)))


@dataclass(frozen=True)
class Cluster:
    address: str

    def results(self, jobs: Sequence[Job], progress: Progress) -> Iterator[tuple[int, Result]]:
        if absent := not_installed("distributed"):
            raise SetupError(f"--scheduler needs Dask. {absent}")
        from distributed import Client, Event

        try:
            client = Client(self.address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SetupError(f"No Dask scheduler answers at {self.address}. Check the address.") from error
        stop = Event(f"firstbad-{uuid.uuid4().hex}", client)
        try:
            yield from self._gather(client, jobs, stop.name)
        finally:
            with contextlib.suppress(Exception):  # the scheduler may be what has gone
                stop.set()
                client.close(timeout=5)

    def _gather(self, client: Any, jobs: Sequence[Job], stop_name: str) -> Iterator[tuple[int, Result]]:
        pending, has_a_gpu = {}, True in _kinds_of_worker(client)
        for index, job in enumerate(jobs):
            if job.needs_gpu and not has_a_gpu:  # Dask would wait for one for ever
                yield index, _no_result(job, "skipped", "This run needs a GPU, and no worker has one.")
            else:
                how = {"pure": False, "resources": {"GPU": 1} if job.needs_gpu else None}
                pending[index] = client.submit(perform_on_a_worker, job, helpers_digest(), stop_name, **how)
        last_seen = dict.fromkeys((False, True), time.monotonic())
        while pending:
            time.sleep(0.2)
            last_seen |= dict.fromkeys(_kinds_of_worker(client), time.monotonic())
            for index, future in list(pending.items()):
                job = jobs[index]
                if future.done():
                    del pending[index]
                    try:
                        result = future.result()
                    except Exception as error:  # such as a run that killed its worker three times
                        result = _no_result(job, "error", f"The worker failed ({type(error).__name__}).")
                    yield index, result
                elif time.monotonic() - last_seen[job.needs_gpu] > PATIENCE:
                    pending.pop(index).cancel()
                    yield index, _no_result(job, "error", f"No worker could take it for {PATIENCE} s.")


def _kinds_of_worker(client: Any) -> set[bool]:
    """False if there is any worker, and True too if one has a GPU."""
    try:
        workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"].values()
    except (OSError, AttributeError):
        return set()
    return {kind for worker in workers for kind in (False, "GPU" in worker["resources"])}
