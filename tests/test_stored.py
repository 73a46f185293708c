"""What commit 5f830e0 stored opens whole, and the names that its docs gave still work."""

import json
from importlib import import_module
from pathlib import Path

import pytest
from conftest import results

import firstbad as package
from firstbad import Diagnosis
from firstbad.records import VERDICT_MIME, json_safe
from firstbad.report.summary import load_runs

STORED = Path(__file__).with_name("stored") / "format1"
DOCUMENTED = {
    "errors": "SetupError",
    "models.caches": "static_cache",
    "report.pictures": "plot_along plot_divergence plot_grid swept",
    "report.summary": "by_notebook finding load_runs runs_table",
    "fixes.export_fake_kernel": "fake_scalar mend_efficient_attention right_fake_kernel",
    "fixes.inductor_tensor_scale": "guard_attention_fusion scale_survives",
    "fixes.meta_tensor_longrope": "tensors_as_buffers",
    "fixes.mixtral_static_cache": "keep_cache_in_step step_arguments",
    "fixes.tensorrt_sdpa_scale": "SIDES fold_attention_scale load scale_factors",
}


def holds(now, then):
    """Every stored field has its value. There may be more."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_a_diagnosis_opens_whole_and_becomes_a_notebook(firstbad):
    stored = json.loads((STORED / "diagnosis/diagnosis.json").read_bytes())
    found = Diagnosis.load(STORED / "diagnosis")
    kept = {key: value for key, value in stored.items() if key not in ("format", "files")}
    assert holds(json_safe(found.to_json()), kept) and "aten.sin" in found._repr_html_()
    assert firstbad("new", STORED / "diagnosis", "again").returncode == 0


def test_a_report_and_a_notebook_open_whole_and_merge(firstbad, tmp_path):
    stored = json.loads((STORED / "report/results.json").read_bytes())["runs"]
    assert holds([run.to_json() for run in load_runs(STORED / "report")], stored)
    outputs = json.loads((STORED / "executed.ipynb").read_bytes())["cells"][-1]["outputs"]
    verdict, (run,) = outputs[-1]["data"][VERDICT_MIME], load_runs(STORED / "executed.ipynb")
    assert holds(run.to_json(), {key: verdict[key] for key in ("outcome", "error", "curve", "fix_verified")})
    assert firstbad("report", STORED / "report", STORED / "executed.ipynb", "--out", "all").returncode == 0
    assert results(tmp_path / "all").keys() == {run.notebook, *(each["notebook"] for each in stored)}


@pytest.mark.parametrize("module", DOCUMENTED)
def test_the_documented_names_work(module):
    assert all(hasattr(import_module(f"firstbad.{module}"), name) for name in DOCUMENTED[module].split())


def test_editors_see_each_public_name():
    source = Path(package.__file__).read_text()
    for name in package.__all__:
        assert f"from {getattr(package, name).__module__} import {name} as {name}" in source
