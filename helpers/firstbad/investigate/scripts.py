"""The verdict of a repro.py. It exits 1 while the bug shows, 0 when not, and 125 if it cannot tell."""

import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name

from firstbad.diagnosis.result import Diagnosis
from firstbad.records import Outcome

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
