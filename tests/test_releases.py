"""Every investigation on the full set of releases. Slow, and about 25 GB: `make test-releases`."""

import json
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.releases
TORCH = ["2.5.1", "2.8.0", "2.10.0", "2.12.1", "2.13.0", "2.15.0", "2.16.0"]
EXPECTED = {
    "inductor_tensor_scale": {
        "wrong": ["2.5.1", "2.8.0", "2.10.0"],
        "crash": ["2.12.1", "2.13.0"],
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
}


@pytest.mark.parametrize("notebook", EXPECTED)
def test_outcomes_on_the_full_set(notebook, tmp_path):
    command = [sys.executable, "-m", "firstbad", "run", notebook, "--env", "full", "--out", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True)
    runs = json.loads((tmp_path / "results.json").read_text())["runs"]
    found = {run["versions"][run["package"]].partition("+")[0]: run["outcome"] for run in runs}
    assert found == {
        release: outcome for outcome, releases in EXPECTED[notebook].items() for release in releases
    }
    for run in runs:
        assert run["fix_verified"] is (True if run["outcome"] in ("wrong", "crash") else None)
