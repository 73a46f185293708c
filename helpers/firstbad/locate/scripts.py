"""What every repro.py shares: its verdict, its exit codes and its layout."""

import ast
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from firstbad.locate.backend import Backend
from firstbad.locate.failure import DIED
from firstbad.locate.graph import Node, Problem
from firstbad.locate.trial import Trial

SEEDS = 4


def split_imports(code: str) -> tuple[list[str], str]:
    lines = code.strip().splitlines()
    imports = [line for line in lines if re.match(r"(import|from) [\w.]+", line)]
    return imports, "\n".join(line for line in lines if line not in imports).strip()


def render_script(
    template: str,
    problem: Problem,
    trial: Trial,
    backend: Backend,
    nodes: Sequence[Node],
    imports: Sequence[str],
    **values: Any,
) -> str:
    names = list(dict.fromkeys(node.op.removeprefix("aten.") for node in nodes if not node.is_view))
    ops = ", ".join(re.sub(r"[^\w.]", "", name) for name in names[:6] or [nodes[-1].op])
    symptom = "crashes on" if trial.failure else "gives a wrong result for"
    title, tolerance = f"{backend.title} {symptom} {ops}.", _tolerance(problem, trial, backend)
    return fill(template, title, trial, imports, tolerance=tolerance, any_dtype=backend.sets_dtype, **values)


def fill(template: str, title: str, trial: Trial, imports: Sequence[str], **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("firstbad.locate"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["repr"] = repr
    script = templates.get_template(template).render(
        title=textwrap.fill(title, 100),
        message=_phrase(trial),
        builds_only=bool(trial.failure and trial.failure.message.startswith(("The parser", "The builder"))),
        kills=bool(trial.failure and trial.failure.kind == DIED),
        imports=sorted(set(imports), key=lambda line: (line.startswith("from"), line)),
        **values,
    )
    ast.parse(script)
    return script + "\n"


def _tolerance(problem: Problem, trial: Trial, backend: Backend) -> float:
    """Above all that rounding explains, so that a mended release passes, and below the bug's own error."""
    rounding = max(
        (
            each.compare_one(name, leaf).tolerance
            for each in map(backend.yardstick, problem.expected())
            for name, leaf in each.eager.items()
        ),
        default=0.0,
    )
    if trial.comparison and not trial.comparison.mismatch:
        rounding = min(2 * rounding, trial.comparison.error / 2)
    return float(f"{rounding:.1g}")


def _phrase(trial: Trial) -> str:
    """The longest stretch of the message with no size or name in it, by which the script knows the crash."""
    if not trial.failure or trial.failure.kind == DIED:
        return ""
    stretches = re.split(r"\S*[\d/%]\S*", trial.failure.message)
    phrase = max(stretches, key=len).strip(" ,:(")
    return textwrap.shorten(phrase, 80, placeholder="") if len(phrase) > 3 else trial.failure.kind
