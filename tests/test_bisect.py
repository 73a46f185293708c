import json
import random
import sys

import pytest
from conftest import write_wheel

from firstbad.notebook import run_script
from firstbad.records import Run
from firstbad.sweep.bisection import Bisection
from firstbad.sweep.package_index import as_evidence

OUTCOMES = {"w": "wrong", "c": "crash", ".": "clean", "o": "other", "e": "error"}


def bisected(history):
    search = Bisection([str(at) for at in range(len(history))])
    while indices := search.next_round():
        assert not search.tried.keys() & set(indices)
        search.tried |= {at: OUTCOMES[history[at]] for at in indices}
    return search


@pytest.mark.parametrize(
    ("history", "changes"),
    [
        ("occcwww..", [(0, "other", None), (1, "crash", None), (4, "wrong", None), (7, "clean", None)]),
        ("....ewww", [(0, "clean", None), (5, "wrong", "4")]),
        ("..e.e.e.www", [(0, "clean", None), (8, "wrong", None)]),
        (".eeeee.eeew", [(0, "clean", None), (10, "wrong", "7")]),
        ("......cccc......", [(0, "clean", None), (6, "crash", None), (10, "clean", None)]),
        ("ww..ee", [(0, "wrong", None), (2, "clean", None), (4, "error", None)]),
        ("eeww..ee", [(0, "error", None), (2, "wrong", "1"), (4, "clean", None), (6, "error", None)]),
        ("e" * 40, [(0, "error", None)]),
    ],
)
def test_every_change_and_what_is_left_open(history, changes):
    search = bisected(history)
    assert [(int(x.version), x.outcome, x.open_from) for x in search.changes()] == changes
    assert len(search.tried) <= 12


@pytest.mark.parametrize("seed", range(100))
def test_the_true_change_is_always_within_the_range_reported(seed):
    generator = random.Random(seed)
    first, second = sorted(generator.sample(range(10, 110), 2))
    truth = "c" * first + "w" * (second - first) + "." * (120 - second)
    search = bisected(
        truth[0] + "".join("e" if generator.random() < 0.1 else x for x in truth[1:-1]) + truth[-1]
    )
    for change in search.changes()[1:]:
        real = first if change.outcome == "wrong" else second
        assert int(change.open_from or change.version) <= real <= int(change.version)
    assert all(OUTCOMES[truth[int(at)]] == outcome for at, outcome in search.to_json()["inferred"].items())
    assert len(search.tried) <= 30


def bisected_on_two_sources(on_conda_forge, on_pypi):
    """A space is a release that conda-forge lacks."""
    search = Bisection([str(at) for at in range(len(on_pypi))])
    while indices := search.next_round() or search.to_confirm():
        for at in indices:
            if at in search.tried or on_conda_forge[at] == " ":
                search.note(at, OUTCOMES[on_pypi[at]], "PyPI")
            else:
                search.note(at, OUTCOMES[on_conda_forge[at]], "conda-forge")
    return search


@pytest.mark.parametrize(
    ("on_conda_forge", "on_pypi", "changes", "tried_again"),
    [
        (" ..", "www", [(0, "wrong", None)], {1, 2}),
        ("ww   ", "ww...", [(0, "wrong", None), (2, "clean", None)], {1}),
        ("ww.. ", "ww...", [(0, "wrong", None), (2, "clean", None)], set()),
        (" . ", "we.", [(0, "wrong", None), (2, "clean", "1")], {1}),
    ],
)
def test_a_change_counts_only_between_builds_from_one_source(on_conda_forge, on_pypi, changes, tried_again):
    search = bisected_on_two_sources(on_conda_forge, on_pypi)
    assert [(int(x.version), x.outcome, x.open_from) for x in search.changes()] == changes
    assert search.tried_again == tried_again and all(x.confirmed for x in search.changes())


@pytest.mark.parametrize(
    ("code", "outcome", "detail"),
    [
        ("assert 1 == 2, 'they differ'", "wrong", "AssertionError: they differ"),
        ("import absent", "other", "ModuleNotFoundError: No module named 'absent'"),
        ("def f(:", "other", "SyntaxError: invalid syntax"),
        ("class Refused(Exception): ...\nraise Refused('no\\nmore')", "crash", "Refused: no"),
        ("try: {}[0]\nexcept KeyError: 1 / 0", "crash", "ZeroDivisionError: division by zero"),
        ("raise ExceptionGroup('two', [OSError()])", "crash", "ExceptionGroup: two (1 sub-exception)"),
        ("import os; os.abort()", "crash", "the process died (SIGABRT)"),
        ("raise SystemExit('off by 3')", "wrong", "off by 3 (exit status 1)"),
    ],
)
def test_a_scripts_failure_is_read_under_a_kernels_colours(code, outcome, detail, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(code)
    found = run_script("script.py", "pytest")
    assert (found.outcome, found.detail) == (outcome, detail)


def test_a_private_index_lists_and_installs_the_releases_for_the_users_python(firstbad, tmp_path):
    folder = tmp_path / "index/firstbad-test-private"
    wheels = [
        write_wheel(folder, folder.name, "1.0", "ANSWER = 41"),
        write_wheel(folder, folder.name, "1.5", tag="cp311-none-any"),
        write_wheel(folder, folder.name, "2.0", "ANSWER = 42"),
    ]
    (folder / "index.html").write_text("".join(f'<a href="{x.name}">{x.name}</a>' for x in wheels))
    (tmp_path / "pip.conf").write_text(f"[install]\nindex-url = {folder.parent.as_uri()}")
    (tmp_path / "check.py").write_text(
        "from firstbad_test_private import ANSWER\nassert ANSWER == 42, ANSWER"
    )
    releases = ("--package", folder.name, "--from", "1.0", "--to", "2.0")
    settings = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_FIND_LINKS": "no/such/folder"}
    done = firstbad("bisect", "check.py", *releases, "--env", sys.executable, "--out", "out", **settings)
    assert done.returncode == 0, done.said
    found = json.loads((tmp_path / "out/bisect.json").read_text())
    assert (found["releases"], found["tried"]) == (["1.0", "2.0"], {"1.0": "wrong", "2.0": "clean"})
    assert "AssertionError: 41" in (tmp_path / "out/index.html").read_text()


def test_a_stand_in_and_another_release_are_no_evidence():
    versions = {"torch": "2.13.0+cpu", "tensorrt-rtx": "1.6.1"}
    real = {"release": "tensorrt-rtx 1.6.1", "outcome": "skipped", "detail": "It built."}
    run = Run("wrong", evidence="stand-in", stands_in_for="the engine", real_part=real, versions=versions)
    asked = [("tensorrt-rtx", "1.6.1"), ("tensorrt", "10.7.0"), ("torch", "2.13.0"), ("torch", "2.12.1")]
    assert [as_evidence(run, *each).outcome for each in asked] == ["skipped", "skipped", "wrong", "error"]


@pytest.mark.slow
def test_a_script_across_real_releases_on_the_users_own_python(firstbad, tmp_path):
    (tmp_path / "repro.py").write_text("import six\nsix.ensure_str('new in 1.12')")
    arguments = (
        "--package",
        "six",
        "--from",
        "1.10",
        "--to",
        "1.15.0",
        "--env",
        sys.executable,
        "--out",
        "out",
    )
    assert firstbad("bisect", "repro.py", *arguments).returncode == 0
    found = json.loads((tmp_path / "out/bisect.json").read_text())
    assert [(each["version"], each["outcome"]) for each in found["changes"]] == [
        ("1.10.0", "crash"),
        ("1.12.0", "clean"),
    ]
    assert found["inferred"] and "From six 1.12.0: right." in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("mixtral_static_cache", "--to", "2.99"), "is not a release"),
        (("mixtral_static_cache", "--to", "newest"), "Write them like"),
        (("mixtral_static_cache", "--to", "2.9.0", "--backend", "export"), "is for a MODEL"),
        (("absent.py", "--to", "2.9.0"), "There is no file"),
    ],
)
def test_bad_input_is_named(firstbad, arguments, said):
    done = firstbad("bisect", "--package", "torch", "--from", "2.8.0", *arguments)
    assert done.returncode == 2 and said in done.said
