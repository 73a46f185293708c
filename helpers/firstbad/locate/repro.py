"""Choose a repro among its drafts, and confirm it in a fresh process."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from firstbad.locate.backend import Backend
from firstbad.locate.expected import Leaves
from firstbad.locate.failure import DIED, Failure
from firstbad.locate.graph import Draft, Problem
from firstbad.locate.isolate import Died, end_with_parent
from firstbad.locate.lab import Bench, death, judge
from firstbad.locate.search import Fault
from firstbad.locate.tolerances import Check, calibrate
from firstbad.locate.trial import Trial
from firstbad.records import BUG_SHOWED, Repro

SHOWS = "The bug shows: "
# How the script words each sort of mismatch.
SORTS = {"shape": "has shape", "dtype": "has dtype", "value": "differs in", "count": "outputs, not"}
ABOUT_THE_SAME = 10.0  # the ratio of two sizes of one fault


def write_repro(bench: Bench, fault: Fault) -> Repro | None:
    """The first draft that shows the bug, confirmed by running its script in a fresh process."""
    lab, nodes = bench.lab, fault.shown_by
    lab.say("writing the repro")
    if not nodes:
        return None
    bug = bench.trial(nodes)
    if bug.outcome not in BUG_SHOWED or (fault.module is not None and not bug.shows(fault.trial)):
        return None  # the bug needs the model's own code
    unconfirmed = None
    for draft in bench.graph.drafts(nodes, bench.wiring.outputs_of(nodes), lab.backend):
        (result,) = lab.attempt([partial(_try, draft, lab.backend, bug)], full=bench.is_full(nodes))
        if isinstance(result, Died) and (trial := death(result)).shows(bug):
            result = trial, calibrate(list(map(lab.backend.yardstick, draft.problem().expected())), [])
        if result and not isinstance(result, Died):
            trial, check = result
            lab.say("confirming the repro in a fresh process")
            repro = confirm(draft.script(trial, check), trial, check.differences, draft.save_values)
            if repro.confirmed:
                return repro
            if unconfirmed:
                break
            unconfirmed = repro
    return unconfirmed


class _Recording:
    """A problem that keeps the backend's results, so that one build serves the verdict and the check."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.results: list[Leaves] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.problem, name)

    def run(self, backend: Backend) -> Iterator[Leaves]:
        for leaves in self.problem.run(backend):
            self.results.append(leaves)
            yield leaves


def _try(draft: Draft, backend: Backend, bug: Trial) -> tuple[Trial, Check] | None:
    try:
        problem = _Recording(draft.problem())
    except Exception:
        return None  # these values do not fit
    trial = judge(cast(Problem, problem), backend)
    if not trial.shows(bug) or _sort(trial) != _sort(bug):
        return None
    return trial, calibrate(list(map(backend.yardstick, problem.expected())), problem.results)


def _sort(trial: Trial) -> str:
    return trial.comparison.kind if trial.comparison else "crash"


def confirm(
    script: str,
    bug: Trial,
    differences: Sequence[str] = (),
    save_values: Callable[[Path], str] | None = None,
) -> Repro:
    """A script is confirmed if it fails as `bug` did. `differences` say how large a mismatch is."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "repro.py").write_text(script, encoding="utf-8")
        values = save_values(folder) if save_values else None
        done = subprocess.run(
            [sys.executable, "repro.py"],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            preexec_fn=end_with_parent,
        )
        # Only the script's own lines: a backend may print anything.
        said = re.findall(f"^{SHOWS}.*", done.stdout, re.MULTILINE) if done.returncode == 1 else []
        if bug.failure:
            confirmed = any(_is_same_crash(line, done.stderr, bug.failure) for line in said)
        else:
            confirmed = any(_is_same_mismatch(line, bug, differences) for line in said)
        output = "\n".join(said) if confirmed else ""
        return Repro(script, confirmed, output, values, (folder / values).read_bytes() if values else b"")


def _is_same_crash(line: str, stderr: str, failure: Failure) -> bool:
    if failure.kind == DIED:
        return "the process died" in line
    return line.startswith(f"{SHOWS}it fails with") and failure.kind in stderr


def _is_same_mismatch(line: str, bug: Trial, differences: Sequence[str]) -> bool:
    is_missing = bug.comparison and bug.comparison.mismatch and not differences
    sorts = [_sort(bug), "count"] if is_missing else [_sort(bug)]
    if not any(SORTS.get(sort, SHOWS) in line for sort in sorts):
        return False
    return (
        _sort(bug) != "value"
        or not differences
        or any(1 / ABOUT_THE_SAME <= _size(line) / _size(each) <= ABOUT_THE_SAME for each in differences)
    )


def _size(difference: str) -> float:
    """As a share of the values. Garbage is garbage, at any size."""
    share = re.search(r"by up to (\S+) of", difference)
    return min(float(share[1]), 1.0) or 1.0 if share else 1.0
