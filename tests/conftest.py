import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # idle threads must not spin on the other worker's core
ROOT = Path(__file__).parent.parent
OLDER = "torch2.10-transformers4.47"
# A verdict that needs no torch, so that the tests of the sweep itself are quick.
VERDICT = """
from types import SimpleNamespace
from firstbad import record
record(SimpleNamespace(outcome={outcome!r}, detail={detail}, error=None, comparison=None), package="numpy")
"""


@pytest.fixture(scope="session", autouse=True)
def forks_stay_possible():
    """Or the first test that trains would send all later diagnoses to fresh processes, which is slow."""
    from firstbad.torch_compat import start_autograd

    start_autograd()


def verdict(outcome="clean", detail="'fine'"):
    return VERDICT.format(outcome=outcome, detail=detail)


def write_notebook(path, *cells, parameters=None):
    code = [new_code_cell(parameters, metadata={"tags": ["parameters"]})] if parameters else []
    code += map(new_code_cell, cells)
    nbformat.write(new_notebook(cells=[new_markdown_cell(f"# About {path.stem}"), *code]), path)
    return path


def write_wheel(folder, name, version, code="", tag="py3-none-any"):
    """A package of one module."""
    module = name.replace("-", "_")
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{module}-{version}-{tag}.whl", "w") as wheel:
        about = f"{module}-{version}.dist-info"
        wheel.writestr(f"{module}.py", code)
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


def results(folder):
    return {run["notebook"]: run for run in json.loads((folder / "results.json").read_text())["runs"]}


@pytest.fixture
def firstbad(tmp_path):
    """The real command, in an empty folder with an empty cache."""

    def call(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, "-m", "firstbad", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "FIRSTBAD_CACHE": str(tmp_path / "cache"), **variables},
            capture_output=True,
            text=True,
        )
        done.said = done.stdout + done.stderr
        assert "Traceback" not in done.said, done.said
        return done

    return call
