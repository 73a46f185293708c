"""The verdict of a repro.py. It exits 1 while the bug shows, 0 when not, and 125 if it cannot tell."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from firstbad.diagnosis.result import Diagnosis
from firstbad.records import Outcome

SHOWS = "The bug shows"


def run_script(path: str, package: str) -> Diagnosis:
    script = Path(path).expanduser()
    is_ours = SHOWS.encode() in script.read_bytes()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, errors="replace")
    raised = "Traceback (most recent call last)" in done.stderr
    errors = re.findall(r"^[\w.]*(?:Error|Exception|NotRun)\b.*", done.stderr, re.MULTILINE)
    failure = errors[-1] if errors else f"exit status {done.returncode}"
    said = " ".join(done.stdout.partition(SHOWS + ":")[2].split())[:300]
    outcome: Outcome
    if done.returncode == 0:
        outcome, detail = "clean", "the script exited 0"
    elif (
        done.returncode == 125
        or (is_ours and not said)
        or failure.startswith(("ImportError", "ModuleNotFound"))
    ):
        outcome, detail = "other", failure  # Python also exits 1 when a script cannot even start
    elif said:
        outcome, detail = "crash" if "process died" in said or raised else "wrong", said
    else:
        is_crash = done.returncode < 0 or (raised and not failure.startswith("AssertionError"))
        outcome, detail = "crash" if is_crash else "wrong", failure
    size = re.search(r"absolute difference[a-z ]*: ([\d.]+(?:e[-+]?\d+)?|inf|nan)", done.stdout + done.stderr)
    versions: dict[str, str] = {canonicalize_name(package): metadata.version(package)}
    return Diagnosis(
        outcome, detail, detail=detail, error=float(size[1]) if size else None, versions=versions
    )
