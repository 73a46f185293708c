"""Installed in a new virtual environment, outside the checkout. Part of `make test-releases`."""

import json
import subprocess
import sys

import pytest
from conftest import OLDER, ROOT, results

pytestmark = pytest.mark.releases
MODEL = """import torch

class Codes(torch.nn.Module):  # pytorch#191499
    def forward(self, x):
        return (x.sigmoid() * 200 + 20).to(torch.uint8).amin(-1)

def build():
    return torch.nn.Sequential(torch.nn.Linear(8, 20), Codes()), (torch.randn(6, 8),)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_diagnose_init_and_run(source, tmp_path):
    def call(program, *arguments, cwd=tmp_path):
        command = [tmp_path / "venv/bin" / program, *arguments]
        return subprocess.run(command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    call("pip", "install", "torch==2.13.0").check_returncode()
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
