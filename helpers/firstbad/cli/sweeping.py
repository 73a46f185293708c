"""What `run` and `bisect` share: their options, and where their jobs go."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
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


def sweep_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(OPTIONS):
        command = option(command)
    return command


def machines(scheduler: str | None, jobs: int | None, on_a_gpu: bool = False) -> "Machines":
    import psutil

    from firstbad.sweep.cluster import Cluster
    from firstbad.sweep.gpu import gpu
    from firstbad.sweep.run import ThisMachine

    if scheduler:
        return Cluster(scheduler)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    affordable = min(cores, psutil.virtual_memory().available // (GIB_PER_RUN << 30))
    return ThisMachine(jobs or (1 if on_a_gpu and gpu() else max(1, affordable)))


@contextmanager
def staging() -> Iterator[Path]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    with tempfile.TemporaryDirectory(prefix="firstbad-") as staged:
        yield Path(staged)
