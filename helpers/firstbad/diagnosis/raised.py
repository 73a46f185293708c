"""Where in the model's own Python a crash was raised, read from its traceback."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from firstbad.locate.failure import Failure
from firstbad.locate.graph import Node
from firstbad.locate.lab import Lab
from firstbad.locate.sources import frames_in, shorten
from firstbad.locate.trial import Trial
from firstbad.records import Culprit

OF_DATA = re.compile(r"data-?dependent", re.IGNORECASE)
NEXT_STEP = (
    "A tracer cannot follow a branch or a loop that depends on a tensor's values. "
    "If the condition always comes out the same, state that before it with torch._check. "
    "Otherwise write the branch with torch.cond or torch.where, or export the model up to that module."
)


def innermost_line(failure: Failure, nodes: Sequence[Node]) -> tuple[str, str] | None:
    """The last frame that lies in a file of the model, as `file:line` and its code."""
    files = {node.source.rpartition(":")[0] for node in nodes if node.source}
    own = [
        each for each in frames_in(failure.trace) if each[0] in files and "-packages/torch/" not in each[0]
    ]
    return (f"{own[-1][0]}:{own[-1][1]}", own[-1][2]) if own else None


def branch_on_a_size(lab: Lab, model: Any, nodes: Sequence[Node], verdict: Trial) -> Culprit | None:
    """A line such as `if boxes.numel() == 0` runs no operation, so no search of those would find it."""
    failure = verdict.failure
    if not (failure and OF_DATA.search(str(failure)) and (line := innermost_line(failure, nodes))):
        return None
    if any(node.source == line[0] for node in nodes):
        return None
    ran = dict.fromkeys(name for node in nodes for name in node.scope)
    owners = (
        [name for name in ran if _has_line(model.model.get_submodule(name), file, number)]
        for file, number, _ in reversed(frames_in(failure.trace))
    )
    modules = next(filter(None, owners), [""])
    proven = (name for name in modules if len(modules) == 1 or lab.trial(model.part(name)).shows(verdict))
    if (module := next(proven, None)) is None:
        return None
    return Culprit(module, [], shorten(line[0]), line[1], "crash", verdict.detail, stage="tracing")


def _has_line(module: Any, file: str, number: int) -> bool:
    """Is that line in one of its methods, other than those that every module has?"""
    methods = (
        x
        for kind in type(module).__mro__
        if not kind.__module__.startswith("torch.")
        for x in vars(kind).values()
    )
    codes = (inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each))
    return any(x.co_filename == file and number in (line for *_, line in x.co_lines()) for x in codes)
