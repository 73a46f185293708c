"""Choose a repro among its drafts, and confirm it in a fresh process."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from firstbad.locate.isolate import end_with_parent
from firstbad.locate.lab import Bench
from firstbad.locate.search import Fault
from firstbad.records import BUG_SHOWED, Repro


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
        if (trial := lab.trial(draft.problem, full=bench.is_full(nodes))).shows(bug):
            lab.say("confirming the repro in a fresh process")
            repro = confirm(draft.script(trial), draft.save_values)
            if repro.confirmed:
                return repro
            if unconfirmed:
                break
            unconfirmed = repro
    return unconfirmed


def confirm(script: str, save_values: Callable[[Path], str] | None = None) -> Repro:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "repro.py").write_text(script, encoding="utf-8")
        values = save_values(folder) if save_values else None
        done = subprocess.run(
            [sys.executable, "repro.py"],
            cwd=folder,
            capture_output=True,
            text=True,
            preexec_fn=end_with_parent,
        )
        # Python also exits 1 on an uncaught exception, so the script must have had its say.
        confirmed = done.returncode == 1 and "The bug shows" in done.stdout
        said = done.stdout[done.stdout.find("The bug shows") :].strip() if confirmed else ""
        return Repro(script, confirmed, said, values, (folder / values).read_bytes() if values else b"")
