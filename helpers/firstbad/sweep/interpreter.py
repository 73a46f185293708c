"""A Python that is ready to run a notebook or a diagnosis, and what it holds."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from firstbad import workbook
from firstbad.errors import SetupError
from firstbad.records import Run, read_results, write_json
from firstbad.sweep.environments import PYTHONS, Environment, cache_folder, digest, package_of

SETTINGS = ("TORCH", "PYTORCH", "CUDA", "NVIDIA", "ATEN", "ONEDNN", "MKL", "OMP_NUM", "CXX", "PYTHONPATH")
PROBE = """
import json, sys
from importlib import metadata
found = {each.metadata["Name"]: each.version for each in reversed(list(metadata.distributions()))}
version = ".".join(map(str, sys.version_info[:3]))
print(json.dumps([version, sys.prefix, {name: found[name] for name in found if name}]))
"""


@dataclass(frozen=True)
class Interpreter:
    python: Path
    version: str
    prefix: Path
    packages: dict[str, str]
    overlay: Path | None = None  # set for the user's own Python: what it lacks

    @classmethod
    def at(cls, python: Path) -> "Interpreter":
        """Ask that Python about itself."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        try:
            with tempfile.TemporaryDirectory() as nowhere:
                command = [str(python), "-B", "-c", PROBE]
                answer = subprocess.check_output(
                    command, cwd=nowhere, env=variables, stderr=subprocess.DEVNULL, timeout=120
                )
            version, prefix, packages = json.loads(answer.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError):
            version = "0"
        if Version(version) < Version(PYTHONS[-1]):
            raise SetupError(
                f"{python} is not a working Python {PYTHONS[-1]} or newer. Give the path of one that is."
            )
        return cls(python, version, Path(prefix), {canonicalize_name(x): packages[x] for x in packages})

    def fingerprint(self) -> str:
        """It changes with anything that could change what this Python computes."""
        settings = sorted(each for each in os.environ.items() if each[0].startswith(SETTINGS))
        return digest(str(self.python), self.version, sorted(self.packages.items()), settings, _hardware())


@cache
def _hardware() -> tuple[object, ...]:
    described = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    processor = sorted({line for line in described if line.startswith(("model name", "flags", "Features"))})
    return platform.system(), platform.machine(), os.cpu_count(), processor, gpu()


# Jupyter kernels that run an environment's Python with this copy of the helpers.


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


# The GPU of this machine, and the runs that were recorded on one.

RECORDED = Path("data/recorded")


@cache
def gpu() -> dict[str, str]:
    """The first GPU's name and driver, or nothing."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    name, _, driver = done.stdout.partition("\n")[0].rpartition(", ")
    return {"gpu": name, "driver": driver} if name and done.returncode == 0 else {}


def write_record(runs: Sequence[Run], hardware: dict[str, str]) -> Path | None:
    """Keep the live verdicts. A stand-in needs no GPU, so it is not worth a record."""
    stamp = {"date": str(date.today()), **hardware}
    kept = [
        replace(run, evidence="recorded", hardware=stamp, page=None) for run in runs if run.evidence == "live"
    ]
    if not kept:
        return None
    folder = workbook.root() / RECORDED
    folder.mkdir(exist_ok=True)
    path = workbook.unused_folder(folder, re.sub(r"\W+", "-", hardware["gpu"].lower())).with_suffix(".json")
    write_json(path, runs=[run.to_json() for run in kept])
    return path


def recorded_runs(notebooks: Collection[str]) -> list[Run]:
    files = sorted((workbook.root() / RECORDED).glob("*.json"))
    runs = (run for path in files for run in read_results(path) if run.notebook in notebooks)
    return [replace(run, evidence="recorded", page=None) for run in runs]
