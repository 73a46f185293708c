"""The set-up that make does, and installs outside the checkout."""

import json
import os
import runpy
import shutil
import socket
import subprocess
import sys

import pytest
from conftest import OLDER, ROOT, results

from firstbad.sweep.environments import PYTHONS
from firstbad.sweep.package_index import uv_pip

BOOTSTRAP = runpy.run_path(str(ROOT / "scripts/bootstrap.py"))
MODEL = """import torch

class Codes(torch.nn.Module):  # pytorch#191499
    def forward(self, x):
        return (x.sigmoid() * 200 + 20).to(torch.uint8).amin(-1)

def build():
    return torch.nn.Sequential(torch.nn.Linear(8, 20), Codes()), (torch.randn(6, 8),)
"""


# A project whose build needs a package that no index has.
UNBUILDABLE = '[build-system]\nrequires = ["absent==1.0"]\nbuild-backend = "absent"\n'


def test_make_replaces_a_venv_of_another_python_and_names_why_an_install_failed(tmp_path):
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").write_text(UNBUILDABLE)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(shutil.which("false"))
    (tmp_path / ".venv/.ready").touch()
    offline = os.environ | {"PIP_NO_INDEX": "1"}
    command = ["make", "lint", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode and "no build of absent==1.0" in done.stderr and "network" not in done.stderr
    version = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert version.startswith(f"Python {(ROOT / '.python-version').read_text().strip()}.")
    assert not any(tmp_path.glob(".venv/.ready*"))


def test_a_lost_network_is_not_taken_for_a_missing_build():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}"
        command = [sys.executable, "-m", "pip", "install", "--retries=1", "--index-url", index, "absent==1.0"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert "Check the network" in BOOTSTRAP["cause_in"](done.stderr)


def test_every_file_names_the_workbenchs_python(firstbad, tmp_path):
    firstbad("init", ".")
    version = (ROOT / ".python-version").read_text().strip()
    for path in (*ROOT.glob("environment*.yml"), tmp_path / "environment.yml"):
        assert f"python={version}\n" in path.read_text(), path


@pytest.mark.releases
@pytest.mark.parametrize(("source", "python"), [("wheel", PYTHONS[0]), ("git", PYTHONS[-1])])
def test_the_core_with_torch_alone_on_the_newest_and_oldest_python(source, python, tmp_path):
    def call(program, *arguments, cwd=tmp_path):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    download = [sys.executable, "-c", BOOTSTRAP["FROM_CONDA_FORGE"], python, tmp_path / "python", tmp_path]
    subprocess.run(download, check=True)
    subprocess.run([tmp_path / "python/bin/python", "-m", "venv", tmp_path / "venv"], check=True)
    assert call("python", "--version").stdout.startswith(f"Python {python}.")
    uv_pip("install", "--python", str(tmp_path / "venv/bin/python"), "torch")
    before = call("pip", "show", "torch").stdout
    if source == "wheel":
        call("pip", "wheel", "--no-deps", ROOT).check_returncode()
    call("pip", "install", next(tmp_path.glob("*.whl"), f"git+{ROOT.resolve().as_uri()}")).check_returncode()
    assert call("pip", "show", "torch").stdout == before

    (tmp_path / "model.py").write_text(MODEL)
    assert "firstbad[onnx]" in call("firstbad", "diagnose", "model.py", "--backend", "onnxruntime").stdout
    assert call("firstbad", "diagnose", "model.py", "--out", "found").returncode == 1
    found = json.loads((tmp_path / "found/diagnosis.json").read_text())
    assert [(each["module"], each["ops"]) for each in found["culprits"]] == [("1", ["aten.amin"])]
    assert found["repro"]["confirmed"] and found["workaround"]["verified"]

    call("firstbad", "init", "my workbook").check_returncode()
    folder = tmp_path / "my workbook" if source == "wheel" else tmp_path  # inside a workbook, and outside any
    call("firstbad", "run", "inductor_tensor_scale", "--env", OLDER, "--force", "--out", "report", cwd=folder)
    run = results(folder / "report")["inductor_tensor_scale"]
    assert (run["outcome"], run["fix_verified"], run["versions"]["torch"]) == ("wrong", True, "2.10.0")
