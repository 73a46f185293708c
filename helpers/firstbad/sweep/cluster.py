"""The same sweep on Dask workers. Each builds its own environments, and shares no folder with the client."""

import contextlib
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstbad.errors import SetupError, not_installed
from firstbad.records import Outcome, Run
from firstbad.sweep.environments import WORKBENCH
from firstbad.sweep.job import Job
from firstbad.sweep.run import Progress, perform
from firstbad.sweep.store import Result, helpers_digest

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
