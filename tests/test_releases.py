"""What needs other releases of torch. Slow, and about 20 GB: `make test-releases`."""

import json
import os
import subprocess
import sys

import pytest
from conftest import ROOT

from firstbad import Diagnosis
from firstbad.sweep.environments import WORKBENCH, resolve
from firstbad.sweep.install import prepare, torch_build
from firstbad.sweep.interpreter import variables

pytestmark = pytest.mark.releases
TORCH = ["2.5.1", "2.8.0", "2.10.0", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]
EXPECTED = {
    "inductor_tensor_scale": {
        "wrong": ["2.5.1", "2.8.0", "2.10.0"],
        "crash": ["2.13.0", "2.14.1"],
        "clean": ["2.15.0", "2.16.0"],
    },
    "mixtral_static_cache": {
        "other": ["4.41.2"],
        "crash": ["4.42.0", "4.47.1"],
        "wrong": ["4.48.0", "5.3.0"],
        "clean": ["5.4.0", "5.27.1"],
    },
    "export_fake_kernel": {"other": TORCH[:1], "crash": TORCH[1:]},
    "meta_tensor_longrope": {"crash": TORCH},
    "tensorrt_sdpa_scale": {"wrong": TORCH},
    "recomputed_minimum": {"clean": TORCH[:2], "wrong": TORCH[2:]},
}

TENSOR_SCALE = """import torch

def attention(q, k, v, mask, scale):  # pytorch#191203
    return torch.softmax(q @ k.transpose(-2, -1) / scale + mask, dim=-1) @ v

def build():
    return attention, (*torch.randn(3, 2, 4, 8, 16), torch.randn(8, 8), torch.tensor(0.5))
"""


@pytest.mark.parametrize("notebook", EXPECTED)
def test_outcomes_on_the_full_set(notebook, tmp_path):
    command = [sys.executable, "-m", "firstbad", "run", notebook, "--env", "full", "--out", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    found = {run["versions"][run["package"] or "torch"].partition("+")[0]: run["outcome"] for run in runs}
    assert found == {
        release: outcome for outcome, releases in EXPECTED[notebook].items() for release in releases
    }
    for run in runs:
        assert run["fix_verified"] is (True if run["outcome"] in ("wrong", "crash") else None)
        assert run["torch_source"] and run["instruction_set"]


@pytest.mark.parametrize("environment", resolve(["default"]), ids=lambda each: each.name)
def test_inductor_vectorises_as_in_the_workbench(environment):
    """Later releases also name extensions, such as avx512_vnni, after the set itself."""
    here, there = (torch_build(each, prepare(each)).instruction_set for each in (WORKBENCH, environment))
    assert there.split()[0] == here.split()[0]


@pytest.mark.parametrize(
    ("releases", "tests"),
    [
        ("torch==2.5.1", "test_private_torch.py"),  # `make test` runs it on the newest
        ("torch==2.13.0", "test_fixes.py::test_the_guard_works_after_a_first_compile_and_comes_off"),
    ],
)
def test_tests_pass_on_another_torch(releases, tests):
    (environment,) = resolve([f"{releases} pytest"])
    interpreter = prepare(environment)
    command = [interpreter.python, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", f"tests/{tests}"]
    inside = os.environ | variables(environment, interpreter)
    done = subprocess.run(command, cwd=ROOT, env=inside, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


def test_diagnose_on_another_release_leaves_a_repro_for_it(tmp_path):
    (tmp_path / "model.py").write_text(TENSOR_SCALE)
    command = [sys.executable, "-m", "firstbad", "diagnose", "model.py", "--out", "out"]
    done = subprocess.run([*command, "--env", "torch==2.13.0"], cwd=tmp_path, capture_output=True, text=True)
    found = Diagnosis.load(tmp_path / "out")
    assert (done.returncode, found.outcome, found.versions["torch"]) == (1, "crash", "2.13.0")
    there = done.stdout.rpartition("Repro, on these releases: ")[2]
    assert subprocess.run(there, shell=True, cwd=tmp_path).returncode == 1
    assert subprocess.run([sys.executable, "out/repro.py"], cwd=tmp_path).returncode == 0
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
