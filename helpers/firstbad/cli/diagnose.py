"""firstbad diagnose, watch and new"""

import ast
import gc
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from firstbad import workbook
from firstbad.errors import SetupError

FILE = click.Path(path_type=Path)
INSIDE = "FIRSTBAD_INSIDE_ENV"  # set once the command runs in the environment that --env names


@click.command()
@click.argument("model")
@click.option(
    "--backend",
    metavar="NAME",
    help="inductor (the default), aot-inductor, export, onnxruntime (the default for .onnx), tensorrt, "
    "torch-tensorrt, decode or eager.",
)
@click.option(
    "--reference",
    metavar="MODEL",
    help="What to judge an .onnx file by: another one, or its torch model.  [default: itself, unoptimised]",
)
@click.option(
    "--budget",
    type=float,
    metavar="SHARE",
    help="The largest relative error that an int8 or float16 file may have, such as 0.02.",
)
@click.option(
    "--inputs",
    type=FILE,
    metavar="FILE",
    help="An .npy, .npz, .safetensors or .pt file, or Polygraphy's JSON.",
)
@click.option("--dtype", metavar="DTYPE", help="Cast the model and its inputs: float32, float16 or bfloat16.")
@click.option(
    "--gradients/--no-gradients",
    default=None,
    help="Judge the backward pass too.  [default: for a model in train mode]",
)
@click.option("--steps", type=int, metavar="N", help="For decode: steps after the prompt.  [default: 16]")
@click.option("--cache", metavar="KIND", help="For decode: static or dynamic.  [default: both]")
@click.option(
    "-o",
    "--option",
    "settings",
    nargs=2,
    multiple=True,
    metavar="NAME VALUE",
    help="A setting of the backend, such as an option of torch.compile or of TensorRT's builder. Repeatable.",
)
@click.option(
    "--env",
    metavar="ENV",
    help="Other releases: a name in data/environments.toml, requirements ('torch==2.13.0') or a Python.",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="The time limit of each build. A hang is located.  [default: 300 and up, by the model's size]",
)
@click.option("--locate-only", is_flag=True, help="Stop at the culprits, with no stage, workaround or repro.")
@click.option(
    "--out", type=FILE, metavar="DIR", help="The folder to write.  [default: a new one in outputs/]"
)
def diagnose(
    model: str, env: str | None, out: Path | None, settings: tuple[tuple[str, str], ...], **options: Any
) -> None:
    """Find the first bad operation of a model, a workaround and a small repro.

    MODEL is file.py[:function], model.pt2, model.onnx, hf:ID or a saved Hugging Face folder. The function,
    `build` by default, returns (model, inputs). Exits 0 for clean, 1 for wrong or crash, and 2 otherwise.
    """
    is_inside = os.environ.pop(INSIDE, None)
    if env is not None and not is_inside:
        _start_again_in(env)

    from firstbad import api
    from firstbad.diagnosis import files

    out = out or workbook.unused_folder(workbook.outputs(), "diagnosis")
    earlier = files.own_files(out)
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    diagnosis = api.diagnose(model, options={name: _value(text) for name, text in settings}, **options)
    click.echo(repr(diagnosis), err=diagnosis.exit_code == 2)
    if earlier and (diagnosis.outcome == "error" or not diagnosis.builds):
        click.echo(f"\nThe earlier diagnosis in {out} is left as it was.", err=True)
    else:
        click.echo(f"\nReport: {diagnosis.save(out).absolute()}")
        if is_inside and diagnosis.repro:
            click.echo(f"Repro, on these releases: {shlex.join([sys.executable, str(out / files.REPRO)])}")
    gc.freeze()  # or Python spends a third of a second on freeing pandas and matplotlib
    sys.exit(diagnosis.exit_code)


def _start_again_in(env: str) -> NoReturn:
    """Become the same command, on that environment's Python and with this copy of the helpers."""
    from firstbad.sweep import environments, install
    from firstbad.sweep.interpreter import variables as activated

    environment, *others = environments.resolve([env])
    if others:
        raise SetupError(f"{env} is a set, and a diagnosis runs in one environment. Try {environment.name}.")
    if not (environment.python or environment.is_built):
        click.echo(f"Building {environment.name}, for this and later runs.", err=True)
    interpreter = install.prepare(environment)
    variables = os.environ | activated(environment, interpreter) | {INSIDE: "1"}
    os.execve(interpreter.python, [str(interpreter.python), "-P", "-m", "firstbad", *sys.argv[1:]], variables)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


@click.command()
@click.argument("diagnosis_dir", type=FILE)
@click.argument("name")
def new(diagnosis_dir: Path, name: str) -> None:
    """Turn a diagnosis into an investigation: notebooks/NAME.ipynb."""
    from firstbad.diagnosis.new_notebook import write_investigation

    path = write_investigation(diagnosis_dir, name)
    click.echo(f"Wrote {path}\nRun it across releases with: firstbad run {path.stem}")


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
    from firstbad import watching
    from firstbad.models import existing

    out = (out or workbook.unused_folder(workbook.outputs(), "watch")).absolute()  # the script may move
    watching.check_is_free(out)
    existing(script)
    said = sys.stderr  # the script's own output stays apart, wherever it sends that
    watched = watching.watch().__enter__()
    watched.stop(watching.run_script(script, arguments))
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
