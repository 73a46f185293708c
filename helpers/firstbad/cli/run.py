"""firstbad run, and firstbad report"""

import sys
from pathlib import Path

import click

from firstbad import workbook
from firstbad.cli.sweeping import Sweeping, out_option, staging, sweep_options
from firstbad.errors import SetupError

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
    from firstbad.sweep import environments, gpu, investigations

    if record and (how.scheduler or not gpu.gpu()):
        raise SetupError("--record keeps what this machine's GPU did. Run it on one, with no --scheduler.")
    found, places = investigations.find(notebooks), environments.resolve(envs)
    grids = investigations.assign(found, how.parameters, MOST_RUNS // len(places))
    recorded = gpu.recorded_runs({each.name for each in found})
    work = [
        how.job(each, place, point, len(grid) > 1)
        for place in places
        for each, grid in zip(found, grids, strict=True)
        for point in grid
    ]

    from firstbad.cli.progress import SweepProgress, print_runs
    from firstbad.report import folder
    from firstbad.report.pages import index_page
    from firstbad.report.preview import Preview
    from firstbad.sweep.run import sweep

    out = how.out or workbook.unused_folder(workbook.outputs(), "run")
    folder.check_writable(out, [job.stem + kind for job in work for kind in (".ipynb", ".html")])
    with staging() as staged, Preview(staged, out) as preview:
        with SweepProgress(len(work), preview) as progress:
            runs = sweep(work, staged, how.machines(work), progress)
        print_runs(runs)
        if preview.has_earlier_report and all(each.outcome == "error" and not each.page for each in runs):
            raise SetupError(f"Nothing could run, so the report in {out} is left as it was.")
        if record and (path := gpu.write_record(runs, gpu.gpu())):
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
    from firstbad.report import folder, merge
    from firstbad.report.pages import index_page

    out = out or workbook.unused_folder(workbook.outputs(), "merged")
    if any(
        out.resolve() == (each if each.is_dir() else each.parent).resolve()
        for each in sources
        if each.suffix != ".ipynb"
    ):
        raise SetupError(f"{out} is one of the sources. Choose another --out.")
    with staging() as staged:
        merged = merge.Merged(staged)
        for source in sources:
            merged.add(source)
        for problem in merged.left_out:
            click.echo(f"Left out: {problem}", err=True)
        if not merged.runs:
            raise SetupError("There is no run to report on.")
        changed = merge.changes(merged.sources)
        for before, after in changed:
            console().print(f"{after.notebook} on {after.release}: {before.outcome} → {after.outcome}")
        folder.publish(merged.runs, index_page(merged.runs, changed, merged.notes()), staged, out)
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")
