"""firstbad envs, lab and init"""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import click

from firstbad import workbook
from firstbad.errors import SetupError, not_installed


@click.group(invoke_without_command=True)
@click.pass_context
def envs(context: click.Context) -> None:
    """List, build and remove environments."""
    if context.invoked_subcommand is None:
        context.invoke(list_environments)


@envs.command("list")
def list_environments() -> None:
    """Show the named environments, and any others that are built."""
    from firstbad.sweep.environments import Catalogue, built, cache_folder

    catalogue = Catalogue.load()
    named = list(catalogue.environments.values())
    others = [each for each in built() if each.folder not in {one.folder for one in named}]
    rows = [("environment", "state", "sets", "requirements")]
    for each in named + others:
        sets = ",".join(name for name, members in catalogue.sets.items() if each.name in members)
        state = "this Python" if each.python else "built" if each.is_built else "not built"
        rows.append((each.name, state, sets, " ".join(each.requirements)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    click.echo(f"\nCache: {cache_folder()}")


@envs.command()
@click.argument("names", nargs=-1, metavar="[ENV]...")
def build(names: tuple[str, ...]) -> None:
    """Build environments ahead of a run. By default, the default set."""
    from firstbad.sweep.environments import resolve
    from firstbad.sweep.install import prepare

    failed = False
    for environment in resolve(names):
        click.echo(f"{environment.name}: ", nl=False)
        try:
            click.echo(prepare(environment).python)
        except SetupError as error:
            click.echo(error)
            failed = True
    sys.exit(2 if failed else 0)


@envs.command()
@click.argument("names", nargs=-1, metavar="[ENV]...")
@click.option("--all", "everything", is_flag=True, help="Remove every environment, and the downloads.")
def remove(names: tuple[str, ...], everything: bool) -> None:
    """Remove environments from the cache."""
    from firstbad.sweep import install
    from firstbad.sweep.environments import WORKBENCH, resolve

    if everything == bool(names):
        raise SetupError("Name the environments to remove, or pass --all alone.")
    if everything:
        install.remove_all()
        click.echo("Removed every environment, and the downloads.")
        return
    for environment in resolve(names):
        if environment == WORKBENCH and WORKBENCH.name not in names:
            continue  # a set may hold it, and it is not in the cache
        if environment.python:
            raise SetupError(f"{environment.name} is your own Python, which firstbad never alters.")
        click.echo(f"{environment.name}: {'removed' if environment.is_built else 'was not built'}")
        install.remove(environment.folder)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("jupyter_options", nargs=-1, type=click.UNPROCESSED)
def lab(jupyter_options: tuple[str, ...]) -> None:
    """Open JupyterLab on your_model.ipynb, with a kernel for each built environment."""
    from firstbad.sweep.environments import Catalogue, built, cache_folder, digest
    from firstbad.sweep.install import prepare
    from firstbad.sweep.interpreter import write_kernel

    if absent := not_installed("jupyterlab"):
        raise SetupError(absent)
    # So that `!firstbad` works in a cell, whether or not this Python's environment was activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    kernels = cache_folder() / "jupyter" / digest(str(workbook.PACKAGE), str(workbook.root()))
    shutil.rmtree(kernels, ignore_errors=True)
    named = [each for each in Catalogue.load().environments.values() if each.is_built]
    for environment in {each.folder: each for each in (*built(), *named)}.values():
        write_kernel(kernels, f"firstbad-{environment.slug}", environment, prepare(environment))
    os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [str(kernels), os.environ.get("JUPYTER_PATH")]))
    as_root = ["--allow-root"] if os.geteuid() == 0 else []  # as in NVIDIA's containers
    command = [sys.executable, "-m", "jupyterlab", *as_root, *_first_page(jupyter_options), *jupyter_options]
    os.execv(sys.executable, command)


def _first_page(options: tuple[str, ...]) -> list[str]:
    """The notebook for the user's own model, unless the user says what to open."""
    if any(re.search("default.url|(root|notebook).dir", each) or Path(each).exists() for each in options):
        return []
    found = [path for path in ("notebooks/your_model.ipynb", "your_model.ipynb") if Path(path).is_file()]
    if not found:
        click.echo("There is no workbook here. `firstbad init .` writes its notebooks.", err=True)
    return [f"--LabApp.default_url=/lab/tree/{path}" for path in found[:1]]


README = """# A firstbad workbook

Each notebook in `notebooks/` follows one bug from a minimal repro to a proven fix.
`your_model.ipynb` is the one to start from.
`data/environments.toml` names the releases that they run on, and reports go in `outputs/`.

```sh
firstbad run                     # every investigation, across releases; prints the report's path
firstbad lab                     # JupyterLab, with a kernel for each environment that has been built
firstbad diagnose my_model.py    # its build() returns (model, inputs)
```
"""
ENVIRONMENT = """# conda env create -f environment.yml
name: firstbad
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - {}
"""
IGNORED = "__pycache__/\n.ipynb_checkpoints/\noutputs/\n"


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), metavar="DIR")
def init(folder: Path) -> None:
    """Write a workbook: the notebooks, their data and the environments. No file of yours is replaced."""
    source = workbook.bundled()
    paths = [*source.glob("notebooks/*.ipynb"), *filter(Path.is_file, source.glob("data/**/*"))]
    files = {folder / path.relative_to(source): path.read_bytes() for path in paths}
    if clash := next((path for path in files if path.exists() and path.read_bytes() != files[path]), None):
        raise SetupError(f"{clash} exists and differs, so nothing was written. Choose another folder.")
    environment = ENVIRONMENT.format(json.dumps(_this_firstbad()))
    extras = {"README.md": README, "environment.yml": environment, ".gitignore": IGNORED}
    for path, content in (files | {folder / name: text.encode() for name, text in extras.items()}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.write_bytes(content)
    (folder / "outputs").mkdir(exist_ok=True)
    click.echo(f"Wrote a workbook in {folder}. From there, try `firstbad run` or `firstbad lab`.")


def _this_firstbad() -> str:
    """A requirement that installs it from where this copy came."""
    from importlib import metadata

    installed = metadata.distribution("firstbad")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"firstbad[workbench] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return "firstbad[workbench]" + (f" @ {origin['url']}" if origin else f"=={installed.version}")
