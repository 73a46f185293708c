"""repro.py: choose among its drafts, write it, and confirm it in a fresh process."""

import ast
import inspect
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from jinja2 import Environment, PackageLoader, StrictUndefined

from firstbad.judge.expected import Leaves
from firstbad.judge.outcomes import DIED, Failure, Trial
from firstbad.judge.tolerances import EXACT, Check, Tolerance, calibrate, difference, typical
from firstbad.records import BUG_SHOWED, Repro
from firstbad.report.privacy import HIDDEN, Scrubber
from firstbad.search.contracts import Backend, Draft, Node, Problem
from firstbad.search.locate import Fault
from firstbad.search.trials import Bench, death, judge
from firstbad.workers import Died, end_with_parent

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


# What every repro.py shares: its verdict, its exit codes and its layout.

SEEDS = 4
NOT_THE_WORDING = rf"""(?<!\w)'[^']*'|"[^"]*"|\S*(?:[\d/%$@~{HIDDEN}]|USER)\S*"""


def split_imports(code: str) -> tuple[list[str], str]:
    lines = code.strip().splitlines()
    imports = [line for line in lines if re.match(r"(import|from) [\w.]+", line)]
    return imports, "\n".join(line for line in lines if line not in imports).strip()


def render_script(
    template: str,
    trial: Trial,
    tolerances: Sequence[Tolerance | None],
    backend: Backend,
    nodes: Sequence[Node],
    imports: Sequence[str],
    **values: Any,
) -> str:
    names = list(dict.fromkeys(node.op.removeprefix("aten.") for node in nodes if not node.is_view))
    ops = ", ".join(re.sub(r"[^\w.]", "", name) for name in names[:6] or [nodes[-1].op])
    symptom = "crashes on" if trial.failure else "gives a wrong result for"
    title = f"{backend.title} {symptom} {ops}."
    return fill(template, title, trial, tolerances, imports, any_dtype=backend.sets_dtype, **values)


def fill(
    template: str,
    title: str,
    trial: Trial,
    tolerances: Sequence[Tolerance | None],
    imports: Sequence[str],
    private: Sequence[str] = (),
    **values: Any,
) -> str:
    """The last tolerance serves for any further outputs. `private` are words that must not be quoted."""
    templates = Environment(
        loader=PackageLoader("firstbad.search"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["repr"] = repr
    script = templates.get_template(template).render(
        title=textwrap.fill(title, 100),
        message=_phrase(trial, Scrubber(private=private)),
        builds_only=bool(trial.failure and trial.failure.message.startswith(("The parser", "The builder"))),
        kills=bool(trial.failure and trial.failure.kind == DIED),
        imports=sorted({*imports, "import numpy as np"}, key=lambda line: (line.startswith("from"), line)),
        tolerances=list(tolerances if len(set(tolerances)) > 1 else tolerances[:1]) or [EXACT],
        check="\n\n\n".join(map(_without_types, (typical, difference))),
        **values,
    )
    script = Scrubber(vocabulary=script, private=()).code(script)  # now, so that what is sent was confirmed
    ast.parse(script)
    return script + "\n"


def _without_types(function: Any) -> str:
    source = inspect.getsource(function).strip()
    return re.sub(
        r"^def .*", lambda line: re.sub(r"(: | -> )[\w.]+", "", line[0]), source, flags=re.MULTILINE
    )


def _phrase(trial: Trial, scrubber: Scrubber) -> str:
    """The longest stretch of the message with no size, name or data, by which the script knows it."""
    if not trial.failure or trial.failure.kind == DIED:
        return ""
    stretches = re.split(NOT_THE_WORDING, scrubber.message(trial.failure.message))
    phrase = max(stretches, key=len).strip(" ,:(")
    return textwrap.shorten(phrase, 80, placeholder="") if len(phrase) > 3 else trial.failure.kind
