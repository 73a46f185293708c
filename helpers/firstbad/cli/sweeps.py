"""firstbad run, bisect and report"""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firstbad import workbook
from firstbad.errors import SetupError

if TYPE_CHECKING:
    from firstbad.sweep.run import Machines
    from firstbad.sweep.store import Job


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
        from firstbad.sweep.store import Job, Limits

        return Job(notebook, place, parameters, Limits(self.timeout, self.memory), in_a_grid, self.force)

    def machines(self, work: Sequence["Job"]) -> "Machines":
        import psutil

        from firstbad.sweep.interpreter import gpu
        from firstbad.sweep.run import Cluster, ThisMachine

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
    from firstbad.workers import scratch_folder

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    with scratch_folder() as scratch:
        (staged := scratch / "report").mkdir()
        yield staged


MOST_RUNS = 10_000


@click.command()
@click.argument("notebooks", nargs=-1, metavar="[NOTEBOOK]...")
@click.option(
    "--env",
    "envs",
    multiple=True,
    metavar="ENV",
    help="A name in data/environments.toml, requirements ('torch==2.10.0', a .txt) or a Python. Repeatable.",
)
@sweep_options
@click.option("--record", is_flag=True, help="On a GPU machine: also keep the verdicts in data/recorded/.")
def run(notebooks: tuple[str, ...], envs: tuple[str, ...], how: Sweeping, record: bool) -> None:
    """Run notebooks across releases, and write a report.

    A NOTEBOOK is a path, or the stem of one in notebooks/. By default, every investigation runs in the
    default set of environments. Exits 0 unless a run is an `error`: a reproduced bug is a result.
    """
    from firstbad.sweep import environments, interpreter, investigations

    if record and (how.scheduler or not interpreter.gpu()):
        raise SetupError("--record keeps what this machine's GPU did. Run it on one, with no --scheduler.")
    found, places = investigations.find(notebooks), environments.resolve(envs)
    grids = investigations.assign(found, how.parameters, MOST_RUNS // len(places))
    recorded = interpreter.recorded_runs({each.name for each in found})
    work = [
        how.job(each, place, point, len(grid) > 1)
        for place in places
        for each, grid in zip(found, grids, strict=True)
        for point in grid
    ]

    from firstbad.cli.progress import SweepProgress, print_runs
    from firstbad.report import folder
    from firstbad.report.folder import Preview, index_page
    from firstbad.sweep.run import sweep

    out = how.out or workbook.unused_folder(workbook.outputs(), "run")
    folder.check_writable(out, [job.stem + kind for job in work for kind in (".ipynb", ".html")])
    with staging() as staged, Preview(staged, out) as preview:
        with SweepProgress(len(work), preview) as progress:
            runs = sweep(work, staged, how.machines(work), progress)
        print_runs(runs)
        if preview.has_earlier_report and all(each.outcome == "error" and not each.page for each in runs):
            raise SetupError(f"Nothing could run, so the report in {out} is left as it was.")
        if record and (path := interpreter.write_record(runs, interpreter.gpu())):
            click.echo(f"Recorded in {path}")
        shown = [*runs, *recorded]
        if kept := folder.publish(shown, index_page(shown), staged, out, preview.has_earlier_report):
            click.echo(f"A run failed, so the earlier report is kept in {kept}")
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")
    sys.exit(2 if any(each.outcome == "error" for each in runs) else 0)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="DIR...")
@out_option
def report(sources: tuple[Path, ...], out: Path | None) -> None:
    """Merge reports and executed notebooks into one report, and show what changed from each to the next.

    Nothing is executed. A damaged file, or one of a newer format, is named and left out.
    """
    from firstbad.cli.progress import console
    from firstbad.report import folder, merging
    from firstbad.report.folder import index_page
    from firstbad.report.summary import fix_words, subject

    out = out or workbook.unused_folder(workbook.outputs(), "merged")
    if any(
        out.resolve() == (each if each.is_dir() else each.parent).resolve()
        for each in sources
        if each.suffix != ".ipynb"
    ):
        raise SetupError(f"{out} is one of the sources. Choose another --out.")
    with staging() as staged:
        merged = merging.Merged(staged)
        for source in sources:
            merged.add(source, out)
        for problem in merged.left_out:
            click.echo(f"Left out: {problem}", err=True)
        if not merged.runs:
            raise SetupError("There is no run to report on.")
        if any(out.resolve().is_relative_to(each.resolve()) for each in sources):
            merged.check_loses_nothing(out)
        changed = merging.changes(merged.sources)
        for before, after in changed:
            is_of_the_fix = before.outcome == after.outcome
            was, now = ((fix_words(x) or "no fix") if is_of_the_fix else x.outcome for x in (before, after))
            now += "" if subject(after) == subject(before) else f" on {subject(after)}"
            console().print(f"{after.notebook} on {subject(before)}: {was} → {now}")
        folder.publish(merged.runs, index_page(merged.runs, changed, merged.notes()), staged, out)
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")


STORED = "bisect.json"


@click.command()
@click.argument("target")
@click.option("--package", required=True, metavar="NAME", help="The package whose releases to try.")
@click.option("--from", "first", required=True, metavar="VERSION")
@click.option("--to", "last", required=True, metavar="VERSION")
@click.option(
    "--env", metavar="ENV", help="Everything but that package.  [default: the workbench's releases]"
)
@click.option("--backend", metavar="NAME", help="For a MODEL. This and the next six are as in `diagnose`.")
@click.option("--dtype", metavar="DTYPE")
@click.option("--inputs", metavar="FILE")
@click.option("--reference", metavar="MODEL")
@click.option("--gradients/--no-gradients", default=None)
@click.option("--steps", type=int, metavar="N")
@click.option("--cache", metavar="KIND")
@sweep_options
def bisect(
    target: str, package: str, first: str, last: str, env: str | None, how: Sweeping, **options: Any
) -> None:
    """Find each release at which the outcome changes.

    TARGET is a notebook, a MODEL or a repro.py. Exits 0 if any release could tell, and 2 otherwise.
    """
    from firstbad.sweep import environments, investigations, package_index
    from firstbad.sweep.bisection import TELLS, Bisection

    notebook, given = investigations.as_notebook(
        target, package, {k: x for k, x in options.items() if x is not None}
    )
    (grid,) = investigations.assign([notebook], how.parameters)
    bases = environments.resolve([env]) if env else [None]
    if len(grid) > 1 or len(bases) > 1:
        raise SetupError(
            "A bisection varies the package alone. Give one environment, and one value of each -p."
        )
    search = Bisection(package_index.releases_between(package, first, last, bases[0]))

    from firstbad.cli.progress import SweepProgress
    from firstbad.records import write_json
    from firstbad.report import folder, summary, timeline
    from firstbad.report.folder import Preview
    from firstbad.report.pages import render
    from firstbad.sweep.run import sweep

    out = how.out or workbook.unused_folder(workbook.outputs(), "bisect")
    folder.check_writable(out, [STORED])
    click.echo(f"{len(search.releases)} releases of {package}.")
    runs = []
    with staging() as staged, Preview(staged, out) as preview:
        with SweepProgress(None, preview) as progress:
            while indices := search.next_round() or search.to_confirm():
                work = []
                for at in indices:
                    place = package_index.with_release(bases[0], package, search.releases[at])
                    place = package_index.with_pypis_torch(place) if at in search.tried else place
                    work.append(how.job(notebook, place, given | grid[0]))
                for at, run in zip(indices, sweep(work, staged, how.machines(work), progress), strict=True):
                    run = package_index.as_evidence(run, package, search.releases[at])
                    search.note(at, run.outcome, run.torch_source)
                    runs.append((at, run))
        ordered = [run for _, run in sorted(runs, key=lambda pair: pair[0])]
        can_tell = any(outcome in TELLS for outcome in search.tried.values())
        if not can_tell:
            click.echo(
                f"No release that was tried can tell. On {ordered[-1].release}: {ordered[-1].detail}",
                err=True,
            )
            if preview.has_earlier_report:
                raise SetupError(f"The report in {out} is left as it was.")
        name = notebook.title if given else notebook.name
        found = {"target": name, "package": package, "releases": search.releases, **search.to_json()}
        write_json(staged / STORED, **found)
        page = render("bisect.html", found=found, runs=ordered, timeline=timeline, summary=summary)
        folder.publish(ordered, page, staged, out, preview.has_earlier_report)
    click.echo(
        "\n".join(
            ["", *timeline.sentences(found), f"Tried {len(search.tried)} of {len(search.releases)} releases."]
        )
    )
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")
    sys.exit(0 if can_tell else 2)
