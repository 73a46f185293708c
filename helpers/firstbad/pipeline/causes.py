"""Failures of a torch model that lie outside its operations, each with its own proof."""

import ast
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

from firstbad.backends import snippets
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
from firstbad.judge.leaves import Gradient, children
from firstbad.judge.outcomes import Failure, Verdict, frames_in, shorten
from firstbad.pipeline.remedy import pasted, proven
from firstbad.pipeline.request import Request
from firstbad.records import BUG_SHOWED, Culprit, imported_versions
from firstbad.search.contracts import Backend, Node
from firstbad.search.locate import Fault
from firstbad.search.recipe import Recipe
from firstbad.search.trials import Runner, Trial
from firstbad.subjects.torch.model import TorchModel
from firstbad.subjects.torch.problem import Call, TorchProblem
from firstbad.subjects.torch.state import fresh, restoring, tensors_in
from firstbad.subjects.torch.tape import nested_leaves
from firstbad.torch_compat import forget_pytree_classes
from firstbad.workers import Died, tell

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
        culprits = _out_of_range(model) if torch.cuda.is_initialized() else []  # before its assert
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


def why_it_cannot_train(runner: Runner, model: TorchModel) -> str:
    """The user's own callable may hold an engine, through which no gradient flows."""
    try:
        model.check_reference()
    except SetupError as error:
        return str(error)
    if not isinstance(runner.backend, Custom) or runner.backend.takes_graphs:
        return ""
    reason = runner.attempt(partial(_try_training, model, runner.backend))
    return "" if isinstance(reason, Died) else reason


def _try_training(model: TorchModel, backend: Backend) -> str:
    try:
        found = next(model.run(backend))
    except SetupError as error:
        return str(error)
    except Exception as error:
        found = {}
        if Failure.of(error).in_backward:
            return ""
    return "" if any(isinstance(name, Gradient) for name in found) else "The backend gives none."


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


def outside_the_operations(
    runner: Runner, model: Any, verdict: Verdict, found: Diagnosis
) -> Diagnosis | None:
    """The whole diagnosis, for a crash that no search of the operations would explain."""
    if _fails_on_anything(runner, model, verdict):
        cure = "raise --timeout" if verdict.hung else "check the backend's settings, and how it is installed"
        advice = f"The model is not to blame: {cure}."
        summary = f"{runner.backend.title} fails even on x + 1, with {verdict.detail.rstrip('.')}. {advice}"
        return replace(found, outcome="error", summary=summary, rows=[])
    if emptied := _emptied_by_the_backend(runner, model, verdict):
        notes = [*found.notes, f"Here {emptied[0].detail}.", KEEP_IT_AS_A_BUFFER]
        return replace(found, culprits=emptied, notes=notes)
    return refused_input(runner, model, verdict, found) or refused_output(runner, model, verdict, found)


class _AddOne(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


def _fails_on_anything(runner: Runner, model: Any, verdict: Verdict) -> bool:
    """A user's own callable may be made for their model alone, so it is not tried."""
    if not verdict.failure or isinstance(runner.backend, Custom):
        return False
    device = next((each.device for each in model.example().tensors().values()), None)
    calls = [Call((torch.ones(4, 4, device=device),))]
    return runner.trial(TorchProblem(_AddOne().eval(), calls, stateless=model.stateless)).shows(verdict)


def _emptied_by_the_backend(runner: Runner, model: Any, verdict: Verdict) -> list[Culprit]:
    """The operation that trips over a meta tensor is innocent. The line that emptied it is not."""
    if not (verdict.failure and OF_META.search(verdict.failure.message)):
        return []

    tell("looking for meta tensors")
    culprits = runner.attempt(partial(_newly_empty, model, runner.backend))
    return [] if isinstance(culprits, Died) else culprits


def _newly_empty(model: Any, backend: Backend) -> list[Culprit]:
    built = [model.model]
    before = {culprit.module for _, culprit in empty_tensors(model.model)}
    with restoring(model.model), torch.no_grad():
        with suppress(Exception), watch_meta_tensors():
            built = list(model.build(backend))
        for each in built:
            found = [x for _, x in empty_tensors(each)] if isinstance(each, torch.nn.Module) else []
            if new := [x for x in found if x.module not in before]:
                return [replace(x, outcome="crash", stage="preparing the model") for x in new]
    return []


def lying_kernels(model: Any, faults: Sequence[Fault], verdict: Verdict) -> list[Culprit | None]:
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
        tell("checking the fake kernels")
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
NO_CACHE = Recipe("model", ["model.config.use_cache = False"], imports=())
ONLY_TENSORS = Recipe(
    "model",
    ["model.register_forward_hook(lambda module, args, output: tensors_in(output))"],
    helpers=[snippets.tensors_in],
)


def refused_input(runner: Runner, model: TorchModel, verdict: Verdict, found: Diagnosis) -> Diagnosis | None:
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
    code = Recipe("model", lines, helpers=[] if all(map(is_dataclass, places)) else [snippets.register])
    tell(f"building the model with {kind.__name__} registered")
    mended = pasted(model, runner.backend, first=code)
    proof = runner.verdict_of(partial(_registering, model, mended, list(places)))
    if _proves_nothing(proof, failure):
        return None
    detail = f"{places[kind]} is of the class {kind.__name__}, which the tracer cannot take apart"
    culprit = Culprit("", [], None, "", "crash", detail, stage="tracing")
    found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
    sentence = f"Register {', '.join(each.__name__ for each in places)} with torch."
    if proof.outcome in BUG_SHOWED:
        return _one_step_on(found, sentence, proof)
    return replace(found, workaround=proven(mended, sentence, proof))


def _unknown_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[type, str]]:
    """Each object that holds tensors and that torch cannot take apart, with the code that reaches it."""
    for path, leaf in tree_flatten_with_path(value)[0] if depth < DEEPEST else ():
        if not (isinstance(leaf, torch.Tensor) or callable(leaf)) and tensors_in(leaf, ""):
            yield type(leaf), (at := name + keystr(path))
            for suffix, child in children(leaf):
                yield from _unknown_in(child, at + suffix, depth + 1)


def refused_output(runner: Runner, model: TorchModel, verdict: Verdict, found: Diagnosis) -> Diagnosis | None:
    """Only if the failure names the class, and goes away once the model stops returning it."""
    failure = verdict.failure
    if not (failure and OF_OUTPUTS.search(failure.message)):
        return None
    named = set(re.findall(r"\w+", failure.message))
    refused = [(path, kind) for path, kind in _objects_returned(model) if kind in named]
    if not refused:
        return None
    path, kind = refused[0]
    tell(f"building the model without its {kind}")
    for sentence, code in _mends(model.model):
        proof = runner.verdict_of(partial(_mended, model, code, runner.backend))
        if _proves_nothing(proof, failure):
            continue
        detail = f"output{path} is of the class {kind}, which cannot be traced"
        culprit = Culprit("", [], *_return_line(model.model), "crash", detail, stage="tracing")
        found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
        if proof.outcome in BUG_SHOWED:
            return _one_step_on(found, sentence, proof)
        mended = pasted(model, runner.backend, first=code)
        proof = runner.verdict_of(partial(_mended, model, code, mended))
        if proof.outcome not in ("clean", "skipped"):
            return replace(found, notes=[*found.notes, f"{sentence} No code for that was proven."])
        return replace(found, workaround=proven(mended, sentence, proof))
    return None


def _proves_nothing(proof: Verdict, failure: Failure) -> bool:
    return proof.outcome == "other" or bool(proof.failure and proof.failure.is_like(failure))


def _one_step_on(found: Diagnosis, sentence: str, proof: Verdict) -> Diagnosis:
    """For a mend that clears this failure, and uncovers another."""
    more = f"{sentence} Then diagnose again: a trial of that still failed ({proof.detail})."
    return replace(found, notes=[*found.notes, more])


def _objects_returned(model: TorchModel) -> list[tuple[str, str]]:
    call = fresh(model.example())
    with restoring(model.model), torch.no_grad():
        found, _ = tree_flatten_with_path(model.model(*call.args, **call.kwargs))
    plain = torch.Tensor | int | float | str | None
    return [(keystr(path), type(leaf).__name__) for path, leaf in found if not isinstance(leaf, plain)]


def _mends(model: torch.nn.Module) -> Iterator[tuple[str, Recipe]]:
    if getattr(getattr(model, "config", None), "use_cache", False):
        yield "Turn off use_cache.", NO_CACHE
    yield "Return the tensors alone, as a list.", ONLY_TENSORS


def _mended(model: TorchModel, mend: Recipe, backend: Backend) -> Verdict:
    """The mend changes what the model returns, so the reference has it too."""
    return Trial(model.with_module(mend.run(model.to_change())), backend).run()


def _registering(model: TorchModel, backend: Backend, kinds: list[type]) -> Verdict:
    try:
        return Trial(model, backend).run()
    finally:
        forget_pytree_classes(kinds)  # a warm worker goes on to other trials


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


def branch_on_a_size(runner: Runner, model: Any, nodes: Sequence[Node], verdict: Verdict) -> Culprit | None:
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
    proven = (name for name in modules if len(modules) == 1 or runner.trial(model.part(name)).shows(verdict))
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
