import json
import random
import sys

import pytest

from firstbad.records import Run
from firstbad.sweep.bisection import Bisection
from firstbad.sweep.releases import as_evidence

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


def test_a_stand_in_and_another_release_are_no_evidence():
    versions = {"torch": "2.13.0+cpu", "tensorrt-rtx": "1.6.1"}
    real = {"release": "tensorrt-rtx 1.6.1", "outcome": "skipped", "detail": "It built."}
    run = Run("wrong", evidence="stand-in", stands_in_for="the engine", real_part=real, versions=versions)
    asked = [("tensorrt-rtx", "1.6.1"), ("tensorrt", "10.7.0"), ("torch", "2.13.0"), ("torch", "2.12.1")]
    assert [as_evidence(run, *each).outcome for each in asked] == ["skipped", "skipped", "wrong", "error"]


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
