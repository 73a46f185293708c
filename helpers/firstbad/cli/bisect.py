"""firstbad bisect"""

import sys
from typing import Any

import click

from firstbad import workbook
from firstbad.cli.sweeping import Sweeping, staging, sweep_options
from firstbad.errors import SetupError

STORED = "bisect.json"


@click.command()
@click.argument("target")
@click.option("--package", required=True, metavar="NAME", help="The package whose releases to try.")
@click.option("--from", "first", required=True, metavar="VERSION")
@click.option("--to", "last", required=True, metavar="VERSION")
@click.option(
    "--env", metavar="ENV", help="Everything but that package.  [default: the workbench's releases]"
)
@click.option("--backend", metavar="NAME", help="For a MODEL. This and the next five are as in `diagnose`.")
@click.option("--dtype", metavar="DTYPE")
@click.option("--inputs", metavar="FILE")
@click.option("--reference", metavar="MODEL")
@click.option("--steps", type=int, metavar="N")
@click.option("--cache", metavar="KIND")
@sweep_options
def bisect(
    target: str, package: str, first: str, last: str, env: str | None, how: Sweeping, **options: Any
) -> None:
    """Find each release at which the outcome changes.

    TARGET is a notebook, a MODEL or a repro.py. Exits 0 if any release could tell, and 2 otherwise.
    """
    from firstbad.sweep import environments, investigations, releases, targets
    from firstbad.sweep.bisection import TELLS, Bisection

    notebook, given = targets.as_notebook(
        target, package, {k: x for k, x in options.items() if x is not None}
    )
    (grid,) = investigations.assign([notebook], how.parameters)
    bases = environments.resolve([env]) if env else [None]
    if len(grid) > 1 or len(bases) > 1:
        raise SetupError(
            "A bisection varies the package alone. Give one environment, and one value of each -p."
        )
    search = Bisection(releases.releases_between(package, first, last, bases[0]))

    from firstbad.cli.progress import SweepProgress
    from firstbad.records import write_json
    from firstbad.report import folder, timeline
    from firstbad.report.html import render
    from firstbad.report.preview import Preview
    from firstbad.report.summary import fix_words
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
                    place = releases.with_release(bases[0], package, search.releases[at])
                    place = releases.with_pypis_torch(place) if at in search.tried else place
                    work.append(how.job(notebook, place, given | grid[0]))
                for at, run in zip(indices, sweep(work, staged, how.machines(work), progress), strict=True):
                    run = releases.as_evidence(run, package, search.releases[at])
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
        page = render("bisect.html", found=found, runs=ordered, timeline=timeline, fix_words=fix_words)
        folder.publish(ordered, page, staged, out, preview.has_earlier_report)
    click.echo(
        "\n".join(
            ["", *timeline.sentences(found), f"Tried {len(search.tried)} of {len(search.releases)} releases."]
        )
    )
    click.echo(f"Report: {(out / folder.INDEX).absolute()}")
    sys.exit(0 if can_tell else 2)
