"""`firstbad report`, what its pages say, and recorded runs."""

import json
import shutil
import tempfile
from base64 import b64decode
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import nbformat
from bs4 import BeautifulSoup
from conftest import write_notebook
from hypothesis import given, settings
from hypothesis import strategies as st

from firstbad import Diagnosis
from firstbad.records import VERDICT_MIME, Run, read_results, write_json
from firstbad.report.folder import index_page, publish
from firstbad.report.merging import Merged, changes
from firstbad.report.notebook_page import notebook_page, pictures_in
from firstbad.report.pictures import plots_for_a_page
from firstbad.report.timeline import plot_timeline
from firstbad.sweep import interpreter as gpu
from firstbad.sweep.investigations import as_notebook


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


RUNS = st.builds(
    lambda outcome, notebook: run(outcome, notebook=notebook, page=f"{notebook}.html"),
    st.sampled_from(["wrong", "clean"]),
    st.sampled_from("xyz"),
)
REPORTS = st.lists(st.lists(RUNS, min_size=1, unique_by=lambda each: each.notebook), min_size=2, max_size=5)


def merge(sources, out):
    with tempfile.TemporaryDirectory() as staged:
        merged = Merged(Path(staged))
        for source in sources:
            merged.add(source, out)
        publish(merged.runs, "", Path(staged), out)
    return merged


@given(REPORTS, st.data())
@settings(max_examples=40, deadline=None, database=None, derandomize=True)
def test_any_grouping_or_order_of_reports_loses_doubles_and_relabels_nothing(tmp_path_factory, reports, data):
    parent, made = tmp_path_factory.mktemp("all"), dict(zip("cbeda", reports, strict=False))
    for day, runs in made.items():
        write_report(parent / day, *runs)
        for each in runs:
            (parent / day / each.page).write_text(f"{day} {each.notebook}")
    order = data.draw(st.permutations(list(made)))
    sources = [parent / day for day in order]
    for number in range(data.draw(st.integers(0, 3))):  # some neighbours are merged beforehand
        start = data.draw(st.integers(0, len(sources) - 1))
        end = data.draw(st.integers(start + 1, len(sources)))
        merge(sources[start:end], part := parent / f"c-part{number}")
        sources[start:end] = [part]
    merged = merge([*sources, parent / data.draw(st.sampled_from(order))], parent / "merged")

    every = [replace(each, origin=day, page=None) for day in order for each in made[day]]
    assert [replace(each, page=None) for each in merged.runs] == every
    by_name = [[each for each in every if each.notebook == name] for name in "xyz"]
    flips = {
        (b.notebook, a.origin, b.origin) for x in by_name for a, b in pairwise(x) if a.outcome != b.outcome
    }
    assert {(b.notebook, a.origin, b.origin) for a, b in changes(merged.sources)} == flips
    for out in ("merged", "merged", "another"):  # the parent now holds each report several times
        runs = merge([parent], parent / out).runs
        assert Counter(repr(replace(each, page=None)) for each in runs) == Counter(map(repr, every))
        assert len(list((parent / out).glob("*-*.html"))) == len(runs)
        for each in runs:
            assert (parent / out / each.page).read_text().endswith(f"{each.origin} {each.notebook}")


def test_each_outcome_stays_with_its_release_and_origin(firstbad, tmp_path):
    for machine, version, outcome in (("a", "2.10.0", "wrong"), ("b", "2.16.0", "clean")):
        (tmp_path / machine).mkdir()
        write_report(tmp_path / machine / "report", run(outcome, version, environment="workbench"))
    archives = [shutil.make_archive(tmp_path / "mailed", kind, tmp_path / "a") for kind in ("zip", "gztar")]
    done = firstbad("report", "a", "b", *archives, "--out", "out")
    assert "bug on torch 2.10.0: wrong → clean on torch 2.16.0" in done.stdout
    assert [each.origin for each in read_results(tmp_path / "out/results.json")] == ["report", "report (2)"]
    assert done.stderr.count("Unpack it") == 2 and "codec" not in done.said


def test_bisections_of_different_targets_are_different_bugs(tmp_path, monkeypatch):
    names = set()
    for at, code in enumerate(["assert 1", "assert 2", "def build(): 1", "def build(): 2"]):
        (tmp_path / str(at)).mkdir()
        monkeypatch.chdir(tmp_path / str(at))
        Path("repro.py").write_text(code)
        names.add(as_notebook("repro.py", "torch", {})[0].name)
    assert len(names) == 4


def test_only_a_crash_is_drawn_as_raised():
    def marks(*runs):
        return [
            x.get_text() for figure, _ in plots_for_a_page(runs) for x in figure.axes[0].get_yticklabels()
        ]

    assert marks(run("clean"), run("crash", "2.13.0")) == []
    assert "raised" not in marks(run("clean"), run("wrong", "2.13.0", error=0.1))
    assert "raised" in marks(run("clean", error=0.0), run("crash", "2.13.0"))


def test_a_bisections_chart_has_each_outcome_on_the_row_of_its_release():
    runs = [run("clean", "1"), run("crash", "4"), run("wrong", "5", error=0.5), run("error", "6")]
    tried = {each.versions["torch"]: each.outcome for each in runs}
    found = {"package": "torch", "releases": [*"123456"], "tried": tried, "inferred": {}}
    (axes,) = plot_timeline(found, runs).axes
    rows = [each.get_text() for each in axes.get_yticklabels()]
    assert {rows[each.get_position()[1]]: each.get_text() for each in axes.texts} == {
        "1": "clean: no figure",
        "2 to 3": "not known",
        "4": "crash: raised",
        "5": "wrong: 0.5",
        "6": "error: cannot tell",
    }
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[0.5, rows.index("5")]]]


def test_the_grid_links_its_runs_and_blames_no_innocent_release():
    stand_in = {"evidence": "stand-in", "stands_in_for": "the engine", "package": "", "fix_verified": True}
    runs = [run("wrong", page="a b.html"), run("clean", "2.13.0", page="c.html")]
    runs += [run("wrong", version, notebook="engine", **stand_in) for version in ("2.10.0", "2.13.0")]
    page = BeautifulSoup(index_page(runs), "html.parser")
    assert [(tile["href"], tile.text.strip()) for tile in page.select("table.grid td a")] == [
        ("a%20b.html", "torch 2.10.0 wrong live"),
        ("c.html", "torch 2.13.0 clean live"),
        ("#bug-2", "a stand-in for the engine wrong stand-in, and fix verified on it only"),
    ]
    finding = page.select("li")[1].text
    assert "is unproven on the engine" in finding and "torch" not in finding


def test_a_long_table_keeps_the_row_of_each_culprit():
    rows = [{"operation": f"op{at}", "outcome": "wrong" if at in (90, 250) else ""} for at in range(300)]
    found = Diagnosis("wrong", "", rows=rows)
    plotted = " ".join(each.get_text() for each in found.plot().axes[0].get_yticklabels())
    for shown in (found.table._repr_html_(), repr(found.table), found._repr_html_(), plotted):
        assert "op90" in shown and "op250" in shown and "op170" not in shown
    assert len(found.table) == 300 and "60 of 300 rows" in repr(found.table)


def test_a_notebooks_page_holds_its_formulas_and_its_own_pictures_alone(tmp_path):
    (folder := tmp_path / "notebooks").mkdir()
    for path in (folder / "my plot.png", folder / "secret.txt", tmp_path / "outside.png"):
        path.write_bytes(path.name.encode())
    text = (
        r"$\sqrt{d}$ $$\frac{a}{b}$$ $\unknown{<b>}$ `$HOME and $PATH` "
        '![](my%20plot.png) <img src="my plot.png"> ![](secret.txt) ![](../outside.png) ![](absent.png)'
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(text)])
    page = BeautifulSoup(notebook_page(notebook, run("clean"), [folder]), "html.parser")
    assert [each["alt"] for each in page.select("img.formula")] == [r"\sqrt{d}", r"\frac{a}{b}"]
    assert [each.text for each in page.select("code")] == [r"\unknown{<b>}", "$HOME and $PATH"]
    held = [b64decode(each["src"].partition(",")[2]) for each in page.select("img:not(.formula)")]
    assert held == [b"my plot.png"] * 2 and page.text.count("this page does not hold") == 3
    assert set(pictures_in(notebook, [folder])) == {folder / "my plot.png"}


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
    assert page.count("<img") == 2 and "<summary>All 1000 runs" in page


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


def test_a_merge_keeps_each_folders_name_and_each_change_and_overwrites_no_last_copy(firstbad, tmp_path):
    write_report(tmp_path / "run (2024)", run("wrong"))
    write_report(tmp_path / "run (2025)", replace(run("clean"), environment="another"))
    write_report(tmp_path / "last", run("wrong"))
    said = firstbad("report", "run (2024)", "run (2025)", "last", "--out", "all/merged").said
    assert "wrong → clean" in said and "clean → wrong" in said
    merged = (tmp_path / "all/merged/results.json").read_text()
    assert "run (2024)" in merged and "run (2025)" in merged
    write_report(tmp_path / "all/new", run("clean"))
    assert "which these sources lack" in firstbad("report", "all", "--out", "all/merged").said
    assert (tmp_path / "all/merged/results.json").read_text() == merged
