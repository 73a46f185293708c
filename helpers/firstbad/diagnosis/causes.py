"""Use the checks where a failure is of their kind."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from firstbad.backends.custom import Custom
from firstbad.checks.fake_kernels import check_fake_kernels
from firstbad.checks.index_bounds import check_index_bounds
from firstbad.checks.meta_tensors import empty_tensors, watch_meta_tensors
from firstbad.checks.running import visit_operations
from firstbad.diagnosis.classes import refused_input, refused_output
from firstbad.diagnosis.request import Request
from firstbad.diagnosis.result import Diagnosis
from firstbad.errors import SetupError
from firstbad.locate.isolate import Died, can_fork
from firstbad.locate.lab import Lab
from firstbad.locate.search import Fault
from firstbad.locate.sources import shorten
from firstbad.locate.trial import Trial
from firstbad.records import Culprit
from firstbad.torch_graphs.model import TorchModel
from firstbad.torch_graphs.problem import Call, TorchProblem
from firstbad.torch_graphs.state import restoring
from firstbad.torch_graphs.tape import nested_leaves
from firstbad.versions import imported_versions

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
