"""Jupyter kernels that run an environment's Python with this copy of the helpers."""

import contextlib
import json
import os
from pathlib import Path

from firstbad import workbook
from firstbad.sweep.environments import Environment, cache_folder, digest, package_of
from firstbad.sweep.interpreter import Interpreter


def helpers_path() -> Path:
    """A folder that holds firstbad alone. Its real parent may hold the workbench's torch too."""
    folder = cache_folder() / "helpers" / digest(str(workbook.PACKAGE))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "firstbad").symlink_to(workbook.PACKAGE)
    return folder


def variables(environment: Environment, interpreter: Interpreter) -> dict[str, str]:
    """What activating the environment would set."""
    search = [str(helpers_path())]
    settings = {
        "PATH": os.pathsep.join([str(interpreter.python.parent), os.environ.get("PATH", os.defpath)]),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        "FIRSTBAD_PACKAGES": " ".join(map(package_of, environment.requirements)),
    }
    if (interpreter.prefix / "conda-meta").is_dir():
        settings["CONDA_PREFIX"] = str(interpreter.prefix)  # Inductor looks for its headers there
    if interpreter.overlay:
        search += filter(None, [os.environ.get("PYTHONPATH"), str(interpreter.overlay)])
        settings["PYTHONDONTWRITEBYTECODE"] = "1"  # not even a .pyc is written there
    else:
        settings["PYTHONNOUSERSITE"] = "1"
    return {**settings, "PYTHONPATH": os.pathsep.join(search)}


def write_kernel(jupyter_path: Path, name: str, environment: Environment, interpreter: Interpreter) -> None:
    folder = jupyter_path / "kernels" / name
    folder.mkdir(parents=True, exist_ok=True)
    spec = {
        "argv": [str(interpreter.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": environment.name,
        "language": "python",
        # Jupyter expands $NAME in these values.
        "env": {key: value.replace("$", "$$") for key, value in variables(environment, interpreter).items()},
    }
    (folder / "kernel.json").write_text(json.dumps(spec), encoding="utf-8")
