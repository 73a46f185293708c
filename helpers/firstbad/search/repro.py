"""repro.py: choose among its drafts, write it, and confirm it in a fresh process."""

import ast
import inspect
import json
import math
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from firstbad.judge.expected import Leaves
from firstbad.judge.outcomes import Verdict
from firstbad.judge.tolerances import EXACT, Check, Tolerance, calibrate, difference, typical
from firstbad.records import BUG_SHOWED, Repro
from firstbad.report.privacy import HIDDEN, Scrubber
from firstbad.search.contracts import Backend, Draft, Node, Problem
from firstbad.search.locate import Fault
from firstbad.search.recipe import in_order
from firstbad.search.trials import Pieces, Runner
from firstbad.workers import Died, end_with_parent, seconds, tell

ABOUT_THE_SAME = 10.0  # the ratio of two sizes of one fault
LONGEST_RUN = 900  # seconds for a script, beside the time limit of its build
TO_START = 45  # seconds that a script which waits for a hang allows for imports and a cold compiler
Meanwhile = Callable[[], object]  # other work, to do while a script runs


def write_repro(pieces: Pieces, fault: Fault, meanwhile: Meanwhile = lambda: None) -> Repro | None:
    """The first draft that shows the bug, confirmed by running its script in a fresh process."""
    runner, nodes = pieces.runner, fault.shown_by
    tell("writing the repro")
    if not nodes:
        return None
    bug = pieces.trial(nodes)
    if bug.outcome not in BUG_SHOWED or (fault.module is not None and not bug.shows(fault.trial)):
        return None  # the bug needs the model's own code
    drafts = pieces.graph.drafts(nodes, pieces.wiring.outputs_of(nodes), runner.backend)
    return first_confirmed(runner, drafts, bug, pieces.is_full(nodes), meanwhile)


def first_confirmed(
    runner: Runner, drafts: Iterable[Draft], bug: Verdict, is_full: bool, meanwhile: Meanwhile
) -> Repro | None:
    unconfirmed = None
    for draft in drafts:
        if result := try_draft(runner, draft, bug, is_full):
            trial, check = result
            repro = confirm(
                draft.script(trial, check), trial, check.differences, draft.save_values, meanwhile
            )
            if repro.confirmed:
                return repro
            if unconfirmed:
                break
            unconfirmed = repro
    return unconfirmed


def try_draft(runner: Runner, draft: Draft, bug: Verdict, is_full: bool) -> tuple[Verdict, Check] | None:
    result = runner.attempt(partial(_try, draft.problem, runner.backend, bug), is_full)
    if isinstance(result, Died) and (trial := Verdict.of_death(result)).shows(bug):
        return trial, calibrate(list(map(runner.backend.yardstick, draft.problem().expected())), [])
    return None if isinstance(result, Died) else result


def _try(make: Callable[[], Problem], backend: Backend, bug: Verdict) -> tuple[Verdict, Check] | None:
    """One build serves the verdict and the script's check."""
    try:
        problem = make()
        expected = list(map(backend.yardstick, problem.expected()))
    except Exception:
        return None  # these values do not fit
    results: list[Leaves] = []

    def run() -> Iterator[Leaves]:
        for leaves in problem.run(backend):
            results.append(leaves)
            yield leaves

    trial = Verdict.of(expected, run())
    return (trial, calibrate(expected, results)) if trial.shows(bug) and _sort(trial) == _sort(bug) else None


def _sort(trial: Verdict) -> str:
    if trial.failure:
        return trial.failure.ending if trial.failure.ending in ("died", "hung") else "raised"
    return trial.comparison.kind if trial.comparison else ""


def confirm(
    script: str,
    bug: Verdict,
    differences: Sequence[Any] = (),
    save_values: Callable[[Path], str] | None = None,
    meanwhile: Meanwhile = lambda: None,
) -> Repro:
    """A script is confirmed if it fails as `bug` did. `differences` say how large a mismatch is."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "repro.py").write_text(script, encoding="utf-8")
        values = save_values(folder) if save_values else None
        status = _run_script(folder, LONGEST_RUN + _patience(bug), meanwhile)
        said, errors = ((folder / each).read_text(errors="replace") for each in ("out", "errors"))
        lines = re.findall(r'^\[\[".*', said, re.MULTILINE)  # a backend may print anything else
        findings = json.loads(lines[-1]) if lines and status == 1 else []
        confirmed = any(_is_the_bug(sort, size, bug, differences, errors) for sort, size, _ in findings)
        output = "\n".join(f"The bug shows: {words}" for *_, words in findings if confirmed)
        return Repro(script, confirmed, output, values, (folder / values).read_bytes() if values else b"")


def _run_script(folder: Path, limit: float, meanwhile: Meanwhile) -> int | None:
    with (folder / "out").open("w") as out, (folder / "errors").open("w") as errors:
        command = [sys.executable, "repro.py", "--json"]
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=errors, preexec_fn=end_with_parent)
    try:
        meanwhile()
        tell("confirming the repro in a fresh process")
        for _ in seconds(limit):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(1)
        return None
    finally:
        process.kill()
        process.wait()


def _patience(bug: Verdict) -> int:
    return TO_START + math.ceil(bug.failure.waited) if bug.failure and bug.hung else 0


def _is_the_bug(sort: str, size: float, bug: Verdict, differences: Sequence[Any], errors: str) -> bool:
    if bug.failure:
        return sort == _sort(bug) and (sort != "raised" or bug.failure.kind in errors)
    if sort == "count":
        return bool(bug.comparison and bug.comparison.mismatch and not differences)
    # Sizes are shares of the values. Garbage is garbage, at any size.
    ratios = [(min(size, 1) or 1) / (min(each[1], 1) or 1) for each in differences if sort == "value"]
    return sort == _sort(bug) and any(1 / ABOUT_THE_SAME <= each <= ABOUT_THE_SAME for each in ratios or [1])


# What every repro.py shares: its verdict, its exit codes and its layout.

SEEDS = 4
NOT_THE_WORDING = rf"""(?<!\w)'[^']*'|"[^"]*"|\S*(?:[\d/%$@~{HIDDEN}]|USER)\S*"""


def render_script(
    template: str,
    trial: Verdict,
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
    return fill(template, title, trial, tolerances, imports, any_dtype=backend.traits.sets_dtype, **values)


def fill(
    template: str,
    title: str,
    trial: Verdict,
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
        builds_only=bool(trial.failure and trial.failure.ending == "not built"),
        kills=_sort(trial) in ("died", "hung"),
        patience=_patience(trial),
        imports=in_order(
            [x for x in (*imports, "import numpy as np") if x not in ("import json", "import sys")]
        ),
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
        r"^def .*",
        lambda line: re.sub(r"(: | -> )[\w.]+( \| None)?", "", line[0]),
        source,
        flags=re.MULTILINE,
    )


def _phrase(trial: Verdict, scrubber: Scrubber) -> str:
    """The longest stretch of the message with no size, name or data, by which the script knows it."""
    if not trial.failure or _sort(trial) != "raised":
        return ""
    stretches = re.split(NOT_THE_WORDING, scrubber.message(trial.failure.message))
    phrase = max(stretches, key=len).strip(" ,:(")
    return textwrap.shorten(phrase, 80, placeholder="") if len(phrase) > 3 else trial.failure.kind
