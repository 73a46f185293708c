"""What `run` and `bisect` share: their options, and where their jobs go."""

import functools
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from firstbad.sweep.job import Job
    from firstbad.sweep.run import Machines

GIB_PER_RUN = 2
POSITIVE = click.FloatRange(0, min_open=True)
out_option = click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The report's folder.  [default: a new one in outputs/]",
)
OPTIONS = [
    click.option(
        "-p",
        "--parameter",
        "parameters",
        nargs=2,
        multiple=True,
        metavar="NAME VALUE",
        help="Set a notebook's parameter. In `run`, several values of one make a grid.",
    ),
    out_option,
    click.option(
        "--jobs",
        type=click.IntRange(1),
        metavar="N",
        help="Runs at a time.  [default: what cores and memory allow]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler."),
    click.option(
        "--timeout",
        type=POSITIVE,
        default=900,
        show_default=True,
        metavar="SECONDS",
        help="The time limit of each run.",
    ),
    click.option("--memory", type=POSITIVE, metavar="GIB", help="The memory limit of each run."),
    click.option("--force", is_flag=True, help="Run again what has a stored result."),
]


@dataclass(frozen=True)
class Sweeping:
    """The values of those options."""

    parameters: tuple[tuple[str, str], ...]
    out: Path | None
    jobs: int | None
    scheduler: str | None
    timeout: float
    memory: float | None
    force: bool

    def job(self, notebook: Any, place: Any, parameters: dict[str, Any], in_a_grid: bool = False) -> "Job":
        from firstbad.sweep.job import Job, Limits

        return Job(notebook, place, parameters, Limits(self.timeout, self.memory), in_a_grid, self.force)

    def machines(self, work: Sequence["Job"]) -> "Machines":
        import psutil

        from firstbad.sweep.cluster import Cluster
        from firstbad.sweep.gpu import gpu
        from firstbad.sweep.run import ThisMachine

        if self.scheduler:
            return Cluster(self.scheduler)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        affordable = min(cores, psutil.virtual_memory().available // (GIB_PER_RUN << 30))
        on_the_gpu = any(job.needs_gpu for job in work) and gpu()
        return ThisMachine(self.jobs or (1 if on_the_gpu else max(1, affordable)))


def sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and hands them to the command as `how`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        how = Sweeping(**{each.name: given.pop(each.name) for each in fields(Sweeping)})
        command(how=how, **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(OPTIONS), gathered)


@contextmanager
def staging() -> Iterator[Path]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    with tempfile.TemporaryDirectory(prefix="firstbad-") as staged:
        yield Path(staged)
