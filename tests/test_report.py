"""`firstbad report`, and recorded runs."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import nbformat
import pytest
from conftest import write_notebook

from firstbad.records import VERDICT_MIME, Run, read_results, write_json
from firstbad.report.folder import Merged, changes, index_page, notebook_page
from firstbad.sweep import interpreter as gpu


def run(outcome, version="2.10.0", **fields):
    given = {"evidence": "live", "package": "torch", "notebook": "bug", "environment": f"torch{version}"}
    return Run(outcome, versions={"torch": version}, **given | fields)


def write_report(folder, *runs):
    folder.mkdir()
    write_json(folder / "results.json", runs=[each.to_json() for each in runs])


def test_merging_shows_what_changed_and_names_what_it_cannot_read(firstbad, tmp_path):
    write_report(
        tmp_path / "monday", run("wrong", page="a.html"), run("clean", "2.13.0", page="../secret.html")
    )
    write_report(tmp_path / "friday", run("clean"), run("clean", "2.13.0"))
    (tmp_path / "monday/a.html").write_text("<script>alert(1)</script>")
    (tmp_path / "secret.html").write_text("secret")
    damaged = {
        "newer": '{"format": 2, "runs": []}',
        "cut": '{"format": 1, "ru',
        "odd": '{"format": 1, "runs": [{"outcome": "wrong", "notebook": 3}]}',
    }
    for name, text in damaged.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "results.json").write_text(text)
    notebook = nbformat.read(write_notebook(tmp_path / "plain.ipynb", "open('ran', 'w')"), as_version=4)
    shown = nbformat.v4.new_output("display_data", {VERDICT_MIME: {"format": 1, **run("crash").to_json()}})
    notebook.cells[1].update(execution_count=1, outputs=[shown])
    nbformat.write(notebook, tmp_path / "plain.ipynb")

    done = firstbad("report", "monday", *damaged, "friday", "plain.ipynb", "--out", "out")
    runs = read_results(tmp_path / "out/results.json")
    assert [each.outcome for each in runs] == ["wrong", "clean", "clean", "clean", "crash"]
    assert done.stdout.count("→") == 1 and "bug on torch 2.10.0: wrong → clean" in done.stdout
    for name, text in damaged.items():
        assert (
            f"{name}/results.json" in done.stderr and (tmp_path / name / "results.json").read_text() == text
        )
    assert not (tmp_path / "ran").exists() and runs[1].page is None
    assert "default-src 'none'" in (tmp_path / "out" / runs[0].page).read_text().partition("<script>")[0]
    assert firstbad("report", "monday", "--out", "monday").returncode == 2


@pytest.mark.parametrize("seed", range(6))
def test_any_grouping_of_reports_loses_doubles_and_relabels_nothing(seed, tmp_path):
    rng, made, parent = random.Random(seed), {}, tmp_path / "all"
    parent.mkdir()
    for day in "abcde":
        names = rng.sample(["x", "y", "z"], rng.randint(1, 3))
        made[day] = [replace(run(rng.choice(["wrong", "clean"])), notebook=name) for name in names]
        write_report(parent / day, *made[day])

    def merge(sources, out):
        merged = Merged(tmp_path)
        for source in sources:
            merged.add(source, out)
        out.mkdir(exist_ok=True)
        write_json(out / "results.json", runs=[each.to_json() for each in merged.runs])
        return merged

    days, cut = [parent / day for day in made], rng.randint(1, 4)
    merge(days[:cut], tmp_path / "early")
    ways = [merge([tmp_path / "early", *days[cut:]], tmp_path / "out")]
    ways += [merge([parent], parent / "merged") for _ in range(2)]
    every = [replace(each, origin=day) for day in made for each in made[day]]
    by_name = [[each for each in every if each.notebook == name] for name in "xyz"]
    flips = sum(a.outcome != b.outcome for runs in by_name for a, b in pairwise(runs))
    assert all(each.runs == every and len(changes(each.sources)) == flips for each in ways)
    assert sorted(merge(days[::-1], tmp_path / "out").runs, key=repr) == sorted(every, key=repr)


def test_a_thousand_runs_can_be_read():
    runs = [
        run(
            "wrong" if minor < 20 or size > 8 else "clean",
            f"2.{minor}.0",
            error=size / 10,
            parameters={"size": size},
        )
        for minor in range(100)
        for size in range(10)
    ]
    page = index_page(runs)
    assert (
        "Silently wrong on 20 releases from torch 2.0.0 to 2.19.0; silently wrong or right on 80 releases"
        in page
    )
    assert page.count("<img") == 3 and "<summary>All 1000 runs" in page


def test_a_record_keeps_live_runs_and_is_shown_as_recorded(tmp_path, monkeypatch):
    """The hardware here is made up, and nothing of it leaves the test's folder."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/environments.toml").touch()
    monkeypatch.chdir(tmp_path)
    runs = [run("wrong", page="a.html"), run("crash", evidence="stand-in"), run("clean", notebook="another")]
    path = gpu.write_record(runs, {"gpu": "Test GPU", "driver": "1.0"})
    assert len(json.loads(path.read_text())["runs"]) == 2
    (recorded,) = gpu.recorded_runs({"bug"})
    assert (recorded.evidence, recorded.page, list(recorded.hardware)) == (
        "recorded",
        None,
        ["date", "gpu", "driver"],
    )
    assert "Right on torch 2.10.0. Recorded on Test GPU: silently wrong" in index_page(
        [run("clean"), recorded]
    )


def test_a_notebooks_page_says_beside_its_outcome_that_it_is_a_stand_in():
    page = notebook_page(nbformat.v4.new_notebook(), run("wrong", evidence="stand-in"))
    assert "stand-in" in page.partition("all runs")[2].partition("</p>")[0]
