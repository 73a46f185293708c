"""What a notebook calls to show its trials and to record its verdict. It never imports torch."""

import inspect
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display
from packaging.utils import canonicalize_name

from firstbad.diagnosis import Diagnosis
from firstbad.records import BUG_SHOWED, FORMAT, VERDICT_MIME, Evidence, Outcome, Run, imported_versions
from firstbad.report.style import Table, banner, fix_sentence, highlighted

if TYPE_CHECKING:
    from firstbad.judge.outcomes import Verdict


def table(trials: Mapping[Any, "Verdict | Diagnosis"]) -> pd.DataFrame:
    """One row for each named trial or diagnosis."""
    rows = [(trial.outcome, trial.error, _failure(trial)) for trial in trials.values()]
    frame = Table(rows, index=list(trials), columns=["outcome", "error", "failure"]).astype({"error": float})
    return frame if any(frame["failure"]) else frame.drop(columns="failure")


def _failure(trial: Any) -> str:
    return "" if trial.outcome in ("clean", "wrong") else trial.detail or trial.summary


def show_source(*objects: Any) -> None:
    """Show functions as they are installed, so that the notebook cannot drift from the code that ran."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(each)) for each in objects)
    display({"text/html": highlighted(source), "text/plain": source}, raw=True)


# The last call of a notebook. The verdict is stored in the notebook itself, as one of its outputs.


def record(
    broken: "Verdict | Diagnosis",
    fixed: "Verdict | Diagnosis | None" = None,
    broken_again: "Verdict | Diagnosis | None" = None,
    *,
    package: str | None = None,
    stands_in_for: str = "",
    real_part: tuple[str, "Diagnosis"] | None = None,
    curve: Mapping[Any, float | None] | None = None,
    curve_axis: str = "",
) -> None:
    """Record the outcome of `broken`, and whether `fixed` and `broken_again` prove the fix.

    `broken_again` is a run with the fix taken off. Without it, the fix is not verified.
    `broken` may be a diagnosis, whose workaround then stands for the fix.
    `package` is the one under study, or empty if none is at fault. The default is a diagnosis's, or torch.
    `curve` gives the error along `curve_axis`, for the summary.
    `stands_in_for` names the part that was replaced, if one was. The evidence is then `stand-in`.
    `real_part` is that part's package, if it is here, with a diagnosis of how far it got.
    """
    evidence: Evidence = "stand-in" if stands_in_for else "live"
    package = getattr(broken, "package", "torch") if package is None else package
    fixed_error = fixed.error if fixed else None
    verified = None
    if broken.outcome in BUG_SHOWED and fixed is not None:
        verified = fixed.outcome == "clean" and _came_back(broken, broken_again)
    if isinstance(broken, Diagnosis):
        rounding = broken.rounding
        if broken.workaround and fixed is None:
            verified, fixed_error = broken.workaround.verified, broken.workaround.error
    else:
        measured = broken.comparison or getattr(fixed, "comparison", None)
        rounding = measured.rounding if measured else None
    run = Run(
        outcome=broken.outcome,
        detail=broken.detail or getattr(broken, "summary", ""),
        evidence=evidence,
        stands_in_for=stands_in_for,
        real_part=_described(*real_part) if real_part else {},
        fix_verified=verified,
        package=package,
        versions=imported_versions(package) | getattr(broken, "versions", {}),
        error=broken.error,
        rounding=rounding,
        fixed_error=fixed_error,
        curve_axis=curve_axis,
        curve={str(x): None if y is None else float(y) for x, y in (curve or {}).items()},
    )
    sentence = f"{_basis(run)}{run.detail.rstrip('.!')}. {fix_sentence(run)}"
    shown = {"text/html": banner(run.outcome, sentence), "text/plain": f"{run.outcome} {sentence}"}
    display({VERDICT_MIME: {"format": FORMAT, **run.to_json()}, **shown}, raw=True)


def _basis(run: Run) -> str:
    if run.outcome in ("error", "skipped"):
        return ""  # no release was judged
    if run.stands_in_for:
        stand_in = f"a stand-in for {run.stands_in_for}"
        return f"on {run.release} (with {stand_in}): " if run.release else f"on {stand_in}: "
    return f"on {run.release or 'this Python'} (live): "


def _came_back(broken: "Verdict | Diagnosis", again: "Verdict | Diagnosis | None") -> bool:
    if again is None:
        return isinstance(broken, Diagnosis) and bool(broken.culprits)  # its search showed the bug again
    first, second = (getattr(each, "failure", None) for each in (broken, again))
    return again.outcome == broken.outcome and (not (first and second) or second.is_like(first))


def _described(package: str, diagnosis: Diagnosis) -> dict[str, str]:
    release = f"{package} {diagnosis.versions.get(package, '')}".strip()
    return {"release": release, "outcome": diagnosis.outcome, "detail": diagnosis.summary}


# The verdict of a repro.py. It exits 1 while the bug shows, 0 when not, and 125 if it cannot tell.

SHOWS = "The bug shows"


def run_script(path: str, package: str) -> Diagnosis:
    script = Path(path).expanduser()
    source = script.read_bytes()
    is_ours = SHOWS.encode() in source
    # A kernel sets FORCE_COLOR, and Python 3.13 and later would then colour the traceback.
    plain = os.environ | {"PYTHON_COLORS": "0", "NO_COLOR": "1"}
    done = subprocess.run(
        [sys.executable, script], env=plain, capture_output=True, text=True, errors="replace"
    )
    raised = _exception_in(done.stderr) if done.returncode >= 0 else ""
    failure = raised or _how_it_ended(done)
    said = " ".join(done.stdout.partition(SHOWS + ":")[2].split())[:300]
    outcome: Outcome
    if done.returncode == 0:
        outcome, detail = "clean", "the script exited 0"
    elif (
        done.returncode == 125
        or (is_ours and not said)
        or failure.startswith(("ImportError", "ModuleNotFound", "SyntaxError"))
    ):
        outcome, detail = "other", failure  # Python also exits 1 when a script cannot even start
    elif said:
        outcome, detail = "crash" if "process died" in said or raised else "wrong", said
    else:
        is_crash = done.returncode < 0 or (raised and not failure.startswith("AssertionError"))
        outcome, detail = "crash" if is_crash else "wrong", failure
    size = re.search(r"absolute difference[a-z ]*: ([\d.]+(?:e[-+]?\d+)?|inf|nan)", done.stdout + done.stderr)
    versions: dict[str, str] = {canonicalize_name(package): metadata.version(package)}
    if re.search(rb"\btorch\b", source) and find_spec("torch"):
        versions["torch"] = metadata.version("torch")
    return Diagnosis(
        outcome, detail, detail=detail, error=float(size[1]) if size else None, versions=versions
    )


def _exception_in(stderr: str) -> str:
    """The first line of the last exception: the one that is not indented, after a traceback's frames."""
    ungrouped = re.sub(r"(?m)^  \| ", "", stderr)  # an ExceptionGroup's lines start with a bar
    return ["", *re.findall(r'^  File ".*\n(?: .*\n)*(\S.*)', ungrouped, re.MULTILINE)][-1]


def _how_it_ended(done: subprocess.CompletedProcess[str]) -> str:
    if done.returncode < 0:
        return f"the process died ({signal.Signals(-done.returncode).name})"
    last_words = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2][:300]
    return f"{last_words} (exit status {done.returncode})" if last_words else f"exit status {done.returncode}"
