"""The real notebooks, on the workbench and on one older release."""

import json
import linecache
import shutil
import subprocess
import sys

import nbformat
import pytest
from conftest import OLDER, ROOT, results

from firstbad import Diagnosis, record
from firstbad.judge.outcomes import shorten
from firstbad.records import Culprit
from firstbad.report.summary import load_runs, newest_report

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def papermill(notebook, out, *parameters):
    command = [sys.executable, "-m", "papermill", str(notebook), out.name, *map(str, parameters)]
    subprocess.run(command, cwd=out.parent, check=True, capture_output=True)
    return nbformat.read(out, as_version=4)


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs_and_document_their_parameters(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") for cell in cells)
    (parameters,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    assert all("  # " in line for line in parameters.source.splitlines())


def test_plain_papermill_runs_from_any_folder_and_the_summary_reads_the_result(tmp_path):
    out = tmp_path / "out.ipynb"
    executed = papermill(ROOT / "notebooks/inductor_tensor_scale.ipynb", out, "-p", "scale", 0.25)
    (run,) = load_runs(out)
    assert (run.notebook, run.outcome, run.fix_verified) == ("inductor_tensor_scale", "clean", None)
    assert run.parameters == {"scale": 0.25}
    assert pictures(executed) >= 2

    summary = papermill(ROOT / "notebooks/summary.ipynb", tmp_path / "summary.ipynb", "-p", "sources", out)
    assert pictures(summary) == 2
    assert "Right on torch 2.16.0" in json.dumps(summary)


def test_mixtral_is_clean_on_the_workbench(tmp_path):
    papermill(ROOT / "notebooks/mixtral_static_cache.ipynb", tmp_path / "out.ipynb", "-p", "steps", 3)
    (run,) = load_runs(tmp_path / "out.ipynb")
    assert (run.outcome, run.fix_verified, list(run.curve)) == ("clean", None, ["0", "1", "2", "3"])


@pytest.mark.parametrize(
    ("name", "parameters", "outcome", "package"),
    [
        ("export_fake_kernel", ("-p", "device", "cpu", "-p", "whole_model", False), "crash", "torch"),
        ("meta_tensor_longrope", (), "crash", ""),
        ("tensorrt_sdpa_scale", ("-p", "tokens", 16), "wrong", ""),
    ],
)
def test_a_stand_in_shows_its_bug_and_claims_no_more(name, parameters, outcome, package, tmp_path):
    executed = papermill(ROOT / f"notebooks/{name}.ipynb", tmp_path / "out.ipynb", *parameters)
    (run,) = load_runs(tmp_path / "out.ipynb")
    assert (run.outcome, run.evidence, run.fix_verified, run.package) == (outcome, "stand-in", True, package)
    assert f"is unproven on {run.stands_in_for}" in executed.cells[-1].outputs[-1].data["text/plain"]


def test_the_gradient_of_a_minimum_is_mended_where_it_is_wrong(tmp_path):
    executed = papermill(ROOT / "notebooks/recomputed_minimum.ipynb", tmp_path / "out.ipynb")
    (run,) = load_runs(tmp_path / "out.ipynb")
    assert (run.outcome, run.fix_verified, pictures(executed)) == ("wrong", True, 1)
    assert max(run.curve.values()) > 1e-3


def test_the_summary_says_that_the_sample_is_not_the_users(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "data", tmp_path / "data")
    shutil.copytree(ROOT / "outputs/sample", tmp_path / "outputs/sample")
    executed = papermill(ROOT / "notebooks/summary.ipynb", tmp_path / "summary.ipynb")
    assert "These are not your runs" in executed.cells[2].outputs[0].data["text/markdown"]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/stored/format1/report", tmp_path / "outputs/mine")
    (tmp_path / "outputs/sample/results.json").touch()  # as a git pull would
    assert newest_report(or_sample=True) == tmp_path / "outputs/mine"


VERSIONS = {"torch": "1.0", "onnxruntime": "2.0"}


@pytest.mark.parametrize(
    ("outcome", "stage", "said"),
    [
        ("error", None, "error Why. This says nothing of the bug, or of a fix."),
        ("clean", None, "clean on onnxruntime 2.0 (live): Why. Nothing went wrong, so no fix is claimed."),
        ("crash", "optimiser", "crash on onnxruntime 2.0 (live): Why. There is no proven fix."),
        ("wrong", "exporter", "wrong on torch 1.0 (live): Why. There is no proven fix."),
    ],
)
def test_the_closing_verdict_names_the_package_at_fault(outcome, stage, said, monkeypatch):
    shown = {}
    monkeypatch.setattr("firstbad.notebook.display", lambda data, raw: shown.update(data))
    culprits = [Culprit("", [], None, stage=stage)] if stage else []
    record(Diagnosis(outcome, "Why.", backend="onnxruntime", culprits=culprits, versions=VERSIONS))
    assert shown["text/plain"] == said


def test_a_cell_is_named_by_what_it_defines_where_its_number_is_unknown(monkeypatch):
    file, lines = "/scratch/ipykernel_1/2.py", ["class A:\n", "    x = 1\n", "def b(): ...\n"]
    monkeypatch.setitem(linecache.cache, file, (0, None, lines, file))
    assert shorten(f"{file}:2") == "<cell with class A>:2"


def test_a_pasted_model_gets_none_of_the_demos_settings(tmp_path):
    notebook = nbformat.read(ROOT / "notebooks/your_model.ipynb", as_version=4)
    (cell,) = [each for each in notebook.cells if "class Norm" in each.source]
    cell.source = "import torch\ndef build():\n    return torch.nn.Linear(4, 4).eval(), (torch.ones(2, 4),)"
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    executed = json.dumps(
        papermill(tmp_path / "mine.ipynb", tmp_path / "out.ipynb", "-p", "backend", "export")
    )
    assert "torch.export agrees" in executed and "in float32, with default settings" in executed


def test_the_notebook_for_your_own_model(tmp_path):
    executed = papermill(ROOT / "notebooks/your_model.ipynb", tmp_path / "out.ipynb", "-p", "out", "saved")
    (run,) = load_runs(tmp_path / "out.ipynb")
    assert (run.outcome, run.fix_verified) == ("wrong", True)
    assert "&lt;cell In[4]&gt;:" in json.dumps(executed) and (tmp_path / "saved/repro.py").is_file()


def run_on_older(*notebooks, out):
    command = [sys.executable, "-m", "firstbad", "run", *notebooks, "--env", OLDER, "--out", out]
    subprocess.run(command, cwd=ROOT, check=True)
    return results(out)


@pytest.mark.slow
def test_bugs_show_and_are_fixed_in_a_real_older_environment(tmp_path):
    runs = run_on_older("mixtral_static_cache", "tensorrt_sdpa_scale", "export_fake_kernel", out=tmp_path)
    assert {name: (run["outcome"], run["evidence"], run["fix_verified"]) for name, run in runs.items()} == {
        "export_fake_kernel": ("crash", "stand-in", True),
        "mixtral_static_cache": ("crash", "live", True),
        "tensorrt_sdpa_scale": ("wrong", "stand-in", True),
    }
    versions = runs["mixtral_static_cache"]["versions"]
    assert (versions["torch"], versions["transformers"]) == ("2.10.0", "4.47.1")
    assert all(pictures(nbformat.read(path, as_version=4)) for path in tmp_path.glob("*.ipynb"))
    assert "places.py" not in "".join(path.read_text() for path in tmp_path.glob("*.ipynb"))


@pytest.mark.slow
def test_a_notebook_without_its_fix_is_not_verified(tmp_path):
    text, fix = (ROOT / "notebooks/mixtral_static_cache.ipynb").read_text(), "with keep_cache_in_step(model):"
    assert fix in text
    (tmp_path / "unfixed.ipynb").write_text(text.replace(fix, "if True:"))
    assert run_on_older(tmp_path / "unfixed.ipynb", out=tmp_path / "out")["unfixed"]["fix_verified"] is False
