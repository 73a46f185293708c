"""firstbad run"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import click

from firstbad import workbook
from firstbad.errors import SetupError

GIB_PER_RUN = 2


@click.command()
@click.argument("notebooks", nargs=-1, metavar="[NOTEBOOK]...")
@click.option(
    "--env",
    "envs",
    multiple=True,
    metavar="ENV",
    help="A name in data/environments.toml, requirements ('torch==2.10.0') or a Python's path. Repeatable.",
)
@click.option(
    "-p",
    "--parameter",
    "parameters",
    nargs=2,
    multiple=True,
    metavar="NAME VALUE",
    help="Set a parameter in each notebook that has it. Repeatable.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The report's folder.  [default: a new one in outputs/]",
)
@click.option(
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Runs at a time.  [default: what cores and memory allow]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=900,
    show_default=True,
    metavar="SECONDS",
    help="The time limit of each run.",
)
@click.option("--record", is_flag=True, help="On a GPU machine: also keep the verdicts in data/recorded/.")
def run(
    notebooks: tuple[str, ...],
    envs: tuple[str, ...],
    parameters: tuple[tuple[str, str], ...],
    out: Path | None,
    jobs: int | None,
    timeout: float,
    record: bool,
) -> None:
    """Run notebooks across releases, and write a report.

    A NOTEBOOK is a path, or the stem of one in notebooks/. By default, every investigation runs in the
    default set of environments. Exits 0 unless a run is an `error`: a reproduced bug is a result.
    """
    from firstbad.sweep import environments, gpu, investigations

    if record and not gpu.gpu():
        raise SetupError("--record keeps what a GPU did, and nvidia-smi finds none. Leave it out.")
    found, places = investigations.find(notebooks), environments.resolve(envs)
    shares = investigations.assign(found, parameters)
    recorded = gpu.recorded_runs({each.name for each in found})

    from firstbad.cli.progress import SweepProgress, print_runs
    from firstbad.report import folder
    from firstbad.sweep.execute import Job
    from firstbad.sweep.run import sweep

    work = [
        Job(each, place, share, timeout)
        for place in places
        for each, share in zip(found, shares, strict=True)
    ]
    out = out or workbook.unused_folder(workbook.outputs(), "run")
    folder.check_writable(out, [job.stem + kind for job in work for kind in (".ipynb", ".html")])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    with tempfile.TemporaryDirectory(prefix="firstbad-") as staged:
        with SweepProgress(len(work)) as progress:
            runs = sweep(work, Path(staged), jobs or _affordable_jobs(), progress.started, progress.ended)
        print_runs(runs)
        if folder.earlier_files(out) and not any(each.page for each in runs):
            raise SetupError(f"Nothing could run, so the report in {out} is left as it was.")
        if record and (path := gpu.write_record(runs, gpu.gpu())):
            click.echo(f"Recorded in {path}")
        if kept := folder.publish([*runs, *recorded], Path(staged), out):
            click.echo(f"A run failed, so the earlier report is kept in {kept}")
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")
    sys.exit(2 if any(each.outcome == "error" for each in runs) else 0)


def _affordable_jobs() -> int:
    import psutil

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(cores, psutil.virtual_memory().available // (GIB_PER_RUN << 30)))
