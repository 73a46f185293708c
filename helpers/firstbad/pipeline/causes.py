"""Failures of a torch model that lie outside its operations, each with its own proof."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from firstbad.backends.custom import Custom
from firstbad.checks import (
    check_fake_kernels,
    check_index_bounds,
    empty_tensors,
    visit_operations,
    watch_meta_tensors,
)
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.leaves import children
from firstbad.judge.outcomes import Failure, Trial, frames_in, shorten
from firstbad.pipeline.remedy import pasted
from firstbad.pipeline.request import Request
from firstbad.records import BUG_SHOWED, Culprit, Workaround, imported_versions
from firstbad.search.contracts import Node
from firstbad.search.locate import Fault
from firstbad.search.trials import Lab
from firstbad.subjects.torch.model import TorchModel
from firstbad.subjects.torch.problem import Call, TorchProblem
from firstbad.subjects.torch.state import fresh, restoring, tensors_in
from firstbad.subjects.torch.tape import nested_leaves
from firstbad.torch_compat import forget_pytree_classes
from firstbad.workers import Died, can_fork

OF_META = re.compile(
    r"meta tensor|(device|on|and|got|from)\W+meta\b|\bmeta and\b|'Meta' backend", re.IGNORECASE
)
OF_FAKES = re.compile(r"MetadataMismatch|fake (\(aka meta\) )?(kernel|impl)|meta kernel", re.IGNORECASE)
KEEP_IT_AS_A_BUFFER = (
    "A pass on the meta device restores only parameters and buffers. "
    "Keep such a tensor with register_buffer(name, tensor, persistent=False)."
)


def fails_in_eager(request: Request, model: Any) -> Diagnosis | None:
    """A diagnosis that names the model's own fault, if a check finds it. Any other fault is raised."""
    problem = "reads a tensor that has no data"
    culprits = _empty_and_read(request, model)  # first, since torch often computes with one in silence
    if not culprits:
        problem = "has an index out of range"
        culprits = [] if can_fork() else _out_of_range(model)  # a GPU's assert would spoil the process
    try:
        if not culprits:
            model.check_reference()
            return None
    except SetupError:
        if not (culprits := _out_of_range(model)):
            raise
    return Diagnosis(
        "error",
        f"The model fails in eager, so no backend is to blame. It {problem}: {culprits[0].detail}.",
        model=request.label,
        backend=request.backend.name,
        culprits=culprits,
        versions=imported_versions(),
    )


def _out_of_range(model: TorchModel) -> list[Culprit]:
    with suppress(Exception):
        return check_index_bounds(model.model, model.calls).culprits
    return []


def _empty_and_read(request: Request, model: Any) -> list[Culprit]:
    """One that is never read does no harm, as with weights that a hook loads just in time."""
    if not any(empty_tensors(model.model)):
        return []
    if request.is_named:
        with watch_meta_tensors():
            model = request.load()
    empty = {tensor.untyped_storage(): culprit for tensor, culprit in empty_tensors(model.model)}
    read: list[Culprit] = []

    def visit(op: Any, args: Any, kwargs: Any, _: Any) -> Any:
        for each in nested_leaves((args, kwargs)):
            if isinstance(each, torch.Tensor) and each.is_meta and each.untyped_storage() in empty:
                culprit = empty.pop(each.untyped_storage())
                read.append(replace(culprit, ops=culprit.ops or [str(op.overloadpacket)], outcome="crash"))
        return op(*args, **kwargs)

    with suppress(Exception):
        visit_operations(visit, model.model, model.calls, None)
    return read


def outside_the_operations(lab: Lab, model: Any, verdict: Trial, found: Diagnosis) -> Diagnosis | None:
    """The whole diagnosis, for a crash that no search of the operations would explain."""
    if _fails_on_anything(lab, model, verdict):
        advice = "The model is not to blame: check the backend's settings, and how it is installed."
        summary = f"{lab.backend.title} fails even on x + 1, with {verdict.detail.rstrip('.')}. {advice}"
        return replace(found, outcome="error", summary=summary, rows=[])
    if emptied := _emptied_by_the_backend(lab, model, verdict):
        notes = [*found.notes, f"Here {emptied[0].detail}.", KEEP_IT_AS_A_BUFFER]
        return replace(found, culprits=emptied, notes=notes)
    return refused_input(lab, model, verdict, found) or refused_output(lab, model, verdict, found)


class _AddOne(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


def _fails_on_anything(lab: Lab, model: Any, verdict: Trial) -> bool:
    """A user's own callable may be made for their model alone, so it is not tried."""
    if not verdict.failure or isinstance(lab.backend, Custom):
        return False
    device = next((each.device for each in model.example().tensors().values()), None)
    calls = [Call((torch.ones(4, 4, device=device),))]
    return lab.trial(lambda: TorchProblem(_AddOne().eval(), calls, stateless=model.stateless)).shows(verdict)


def _emptied_by_the_backend(lab: Lab, model: Any, verdict: Trial) -> list[Culprit]:
    """The operation that trips over a meta tensor is innocent. The line that emptied it is not."""
    if not (verdict.failure and OF_META.search(verdict.failure.message)):
        return []

    def work() -> list[Culprit]:
        built = [model.model]
        before = {culprit.module for _, culprit in empty_tensors(model.model)}
        with restoring(model.model), torch.no_grad():
            with suppress(Exception), watch_meta_tensors():
                built = list(model.build(lab.backend))
            for each in built:
                found = [x for _, x in empty_tensors(each)] if isinstance(each, torch.nn.Module) else []
                if new := [x for x in found if x.module not in before]:
                    return [replace(x, outcome="crash", stage="preparing the model") for x in new]
        return []

    lab.say("looking for meta tensors")
    (culprits,) = lab.attempt([work], full=True)
    return [] if isinstance(culprits, Died) else culprits


def lying_kernels(lab: Lab, model: Any, faults: Sequence[Fault], verdict: Trial) -> list[Culprit | None]:
    """For each fault, the operation in it whose fake kernel is wrong, if that can be its cause."""
    says_so = bool(verdict.failure and OF_FAKES.search(str(verdict.failure)))

    def suspects(fault: Fault) -> set[tuple[str, str | None]]:
        # torch's own fake kernels differ in harmless ways, so they count only when the failure says so.
        return {
            (op, node.source and shorten(node.source))
            for node in fault.nodes
            for op in node.lowered
            if says_so or not op.startswith(("aten.", "prims."))
        }

    found: list[Culprit] = []
    if any(map(suspects, faults)):
        lab.say("checking the fake kernels")
        found = check_fake_kernels(model.model, model.calls).culprits
    return [
        next(
            (replace(x, stage="fake kernel") for x in found if (x.ops[0], x.source) in suspects(fault)), None
        )
        for fault in faults
    ]


# A tracer refuses a model for the class of what it takes or returns. None of its operations is to blame.

OF_OUTPUTS = re.compile(r"output|return|pytree", re.IGNORECASE)
DEEPEST = 8
NO_CACHE = "model.config.use_cache = False"
ONLY_TENSORS = """import torch


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (dict, list, tuple)):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        value = [*(getattr(value, name, None) for name in slots), *getattr(value, "__dict__", {}).values()]
    parts = value.values() if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in tensors_in(part)]


model.register_forward_hook(lambda module, args, output: tensors_in(output))"""


REGISTER = """import torch


def register(kind):
    def with_keys(value):
        return [(torch.utils._pytree.GetAttrKey(k), x) for k, x in vars(value).items()], list(vars(value))

    def rebuild(values, names):
        vars(value := object.__new__(kind)).update(zip(names, values))
        return value

    torch.utils._pytree.register_pytree_node(
        kind,
        lambda value: (list(vars(value).values()), list(vars(value))),
        rebuild,
        serialized_type_name=kind.__qualname__,
        flatten_with_keys_fn=with_keys,
    )

"""


def refused_input(lab: Lab, model: TorchModel, verdict: Trial, found: Diagnosis) -> Diagnosis | None:
    """Only if the failure names the class, and goes away once that is registered."""
    if not (failure := verdict.failure):
        return None
    places = dict(
        reversed([x for name, given in vars(model.example()).items() for x in _unknown_in(given, name)])
    )
    named = set(re.findall(r"\w+", failure.trace[-2000:]))
    if not (kind := next((each for each in places if each.__name__ in named), None)):
        return None
    lines = [
        f"{'torch.export.register_dataclass' if is_dataclass(x) else 'register'}(type({at}))"
        for x, at in places.items()
    ]
    code = "\n".join(["import torch\n" if all(map(is_dataclass, places)) else REGISTER, *lines])
    lab.say(f"building the model with {kind.__name__} registered")
    mended = pasted(model, lab.backend, first=code)
    try:
        proof = lab.trial(lambda: model, mended, full=True)
    finally:
        forget_pytree_classes(places)  # with no fork, that build ran in the user's process
    if _proves_nothing(proof, failure):
        return None
    detail = f"{places[kind]} is of the class {kind.__name__}, which the tracer cannot take apart"
    culprit = Culprit("", [], None, "", "crash", detail, stage="tracing")
    found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
    sentence = f"Register {', '.join(each.__name__ for each in places)} with torch."
    if proof.outcome in BUG_SHOWED:
        return _one_step_on(found, sentence, proof)
    text = mended.recipe(model.is_dynamic)
    return replace(found, workaround=Workaround(text, proof.outcome == "clean", sentence, proof.error))


def _unknown_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[type, str]]:
    """Each object that holds tensors and that torch cannot take apart, with the code that reaches it."""
    for path, leaf in tree_flatten_with_path(value)[0] if depth < DEEPEST else ():
        if not (isinstance(leaf, torch.Tensor) or callable(leaf)) and tensors_in(leaf, ""):
            yield type(leaf), (at := name + keystr(path))
            for suffix, child in children(leaf):
                yield from _unknown_in(child, at + suffix, depth + 1)


def refused_output(lab: Lab, model: TorchModel, verdict: Trial, found: Diagnosis) -> Diagnosis | None:
    """Only if the failure names the class, and goes away once the model stops returning it."""
    failure = verdict.failure
    if not (failure and OF_OUTPUTS.search(failure.message)):
        return None
    named = set(re.findall(r"\w+", failure.message))
    refused = [(path, kind) for path, kind in _objects_returned(model) if kind in named]
    if not refused:
        return None
    path, kind = refused[0]
    lab.say(f"building the model without its {kind}")
    for sentence, code in _mends(model.model):
        proof = lab.trial(partial(_mended, model, code), full=True)
        if _proves_nothing(proof, failure):
            continue
        detail = f"output{path} is of the class {kind}, which cannot be traced"
        culprit = Culprit("", [], *_return_line(model.model), "crash", detail, stage="tracing")
        found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
        if proof.outcome in BUG_SHOWED:
            return _one_step_on(found, sentence, proof)
        mended = pasted(model, lab.backend, first=code)
        proof = lab.trial(partial(_mended, model, code), mended, full=True)
        if proof.outcome not in ("clean", "skipped"):
            return replace(found, notes=[*found.notes, f"{sentence} No code for that was proven."])
        text = mended.recipe(model.is_dynamic)
        return replace(found, workaround=Workaround(text, proof.outcome == "clean", sentence, proof.error))
    return None


def _proves_nothing(proof: Trial, failure: Failure) -> bool:
    return proof.outcome == "other" or bool(proof.failure and proof.failure.is_like(failure))


def _one_step_on(found: Diagnosis, sentence: str, proof: Trial) -> Diagnosis:
    """For a mend that clears this failure, and uncovers another."""
    more = f"{sentence} Then diagnose again: a trial of that still failed ({proof.detail})."
    return replace(found, notes=[*found.notes, more])


def _objects_returned(model: TorchModel) -> list[tuple[str, str]]:
    call = fresh(model.example())
    with restoring(model.model), torch.no_grad():
        found, _ = tree_flatten_with_path(model.model(*call.args, **call.kwargs))
    plain = torch.Tensor | int | float | str | None
    return [(keystr(path), type(leaf).__name__) for path, leaf in found if not isinstance(leaf, plain)]


def _mends(model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    if getattr(getattr(model, "config", None), "use_cache", False):
        yield "Turn off use_cache.", NO_CACHE
    yield "Return the tensors alone, as a list.", ONLY_TENSORS


def _mended(model: TorchModel, code: str) -> TorchModel:
    module = model.model if can_fork() else copy.deepcopy(model.model)
    exec(code, {"model": module})
    return model.with_module(module)


def _return_line(model: Any) -> tuple[str | None, str]:
    """That of `forward`, or its first line if it has several."""
    with suppress(OSError, TypeError, SyntaxError):
        forward = inspect.unwrap(getattr(model.forward, "written_as", model.forward))
        lines, first = inspect.getsourcelines(forward)
        (function,) = ast.parse(textwrap.dedent("".join(lines))).body
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
        at = (returns[0] if len(returns) == 1 else function).lineno - 1
        return shorten(f"{inspect.getsourcefile(forward)}:{first + at}"), lines[at].strip()
    return None, ""


# Where in the model's own Python a crash was raised, read from its traceback.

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
