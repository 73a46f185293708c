"""What every repro.py shares: its verdict, its exit codes and its layout."""

import ast
import inspect
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from firstbad.locate.backend import Backend
from firstbad.locate.difference import Tolerance, difference, typical
from firstbad.locate.failure import DIED
from firstbad.locate.graph import Node
from firstbad.locate.tolerances import EXACT
from firstbad.locate.trial import Trial
from firstbad.report.privacy import HIDDEN, Scrubber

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
        loader=PackageLoader("firstbad.locate"),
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
