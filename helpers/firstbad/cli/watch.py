"""firstbad watch"""

import signal
import sys
from pathlib import Path

import click

from firstbad import workbook


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to write.  [default: a new one in outputs/]",
)
@click.argument("script", type=click.Path(path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def watch(out: Path | None, script: Path, arguments: tuple[str, ...]) -> None:
    """Run a script as Python would, and diagnose each model that it compiles or exports.

    Ctrl-C ends the script, and goes on to the diagnoses.
    Exits 0 for clean, 1 for wrong or crash, and 2 otherwise.
    """
    from firstbad.models.forms import existing
    from firstbad.watching import api, files
    from firstbad.watching.script import run_script

    out = (out or workbook.unused_folder(workbook.outputs(), "watch")).absolute()  # the script may move
    files.check_is_free(out)
    existing(script)
    said = sys.stderr  # the script's own output stays apart, wherever it sends that
    watched = api.watch().__enter__()
    watched.stop(run_script(script, arguments))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        watched.diagnose_each(lambda x: click.echo(f"\n== {x.model} on {x.backend} ==\n{x!r}", said))
    except KeyboardInterrupt:
        watched.gaps.append("The diagnoses were interrupted, so some models were not judged.")
        raise
    finally:
        click.echo("\n".join(["", *watched.gaps, f"Report: {watched.save(out)}"]), said)
    sys.exit(watched.exit_code)
