"""firstbad init"""

import json
from pathlib import Path

import click

from firstbad import workbook
from firstbad.errors import SetupError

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
