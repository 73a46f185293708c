"""Judge a torch model as its user compiles it: really compiled, and at more than one size."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from firstbad.backends.custom import CompiledParts
from firstbad.checks import check_index_bounds
from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.outcomes import Trial
from firstbad.records import BUG_SHOWED
from firstbad.search.contracts import Backend
from firstbad.search.trials import Lab, death, judge
from firstbad.subjects.torch.model import Resized, TorchModel
from firstbad.subjects.torch.problem import Call
from firstbad.torch_compat import (
    DynamoUse,
    dynamic_dims,
    is_in_marked_range,
    recompile_limit,
    watching_dynamo,
)
from firstbad.workers import Died

MOST_RECOMPILES = 4096
NOTHING_COMPILED = (
    "torch.compile compiled nothing, so there is nothing to judge. "
    "Check TORCHDYNAMO_DISABLE, torch.compiler.disable and torch.compiler.set_stance."
)
PAST_THE_LIMIT = "These calls pass Dynamo's limit on recompiling, and your program runs the rest in eager."
AS_IT_IS = (
    "The model calls a function that is compiled already, and was run as it is, with only that compiled."
)


class Watched:
    """The model, with a record of what Dynamo did in its last run."""

    def __init__(self, model: TorchModel) -> None:
        self.model, self.use = model, DynamoUse()
        self.remarks: list[str] = []

    def expected(self) -> list[Expected]:
        return self.model.expected()

    def run(self, backend: Backend) -> Iterator[Leaves]:
        counts = [0]
        with watching_dynamo() as self.use:
            for found in self.model.run(backend):
                counts.append(self.use.graphs_run)
                yield found
        in_eager = [str(call) for call in range(1, len(counts)) if counts[call] == counts[call - 1]]
        if in_eager and self.use.asked and "exporting" not in backend.traces_as:
            self.remarks = [f"No compiled code ran in call {', '.join(in_eager)}."]


def judge_as_compiled(lab: Lab, model: Any, backend_is_named: bool) -> Trial:
    # Compiling the whole would swallow a compiled function that it calls, and that function's settings.
    if model.calls_compiled is not None and not (backend_is_named or model.compiled_with):
        whole, lab.backend = lab.backend, CompiledParts({}, model.calls_compiled)
        if (verdict := _judge(lab, model)).outcome != "clean":
            return replace(verdict, remarks=(*verdict.remarks, AS_IT_IS))
        lab.backend = whole
    return _judge(lab, model)


def _judge(lab: Lab, model: Any) -> Trial:
    verdict, use = _build(lab, model)
    if verdict.outcome == "clean" and use.hit_the_limit:
        lab.say("building the model with no limit on recompiling")
        lab.settings.enter_context(recompile_limit(MOST_RECOMPILES))
        verdict, use = _build(lab, model)
        if verdict.outcome == "clean" and use.hit_the_limit:
            raise SetupError(
                f"{PAST_THE_LIMIT} Raise the `recompile_limit` of torch.compile, or give fewer calls."
            )
        lifted = f"{PAST_THE_LIMIT} The limit was lifted here, so that every call is compiled."
        verdict = replace(verdict, remarks=(*verdict.remarks, lifted))
    if verdict.outcome == "clean" and use.asked and not use.graphs_run:
        raise SetupError(NOTHING_COMPILED)
    if isinstance(lab.backend, CompiledParts) and verdict.outcome in BUG_SHOWED:
        lab.backend = lab.backend.whole  # a piece of the model has none of those modules
    return replace(verdict, remarks=(*verdict.remarks, *_of_sizes(model, verdict)))


def _build(lab: Lab, model: TorchModel) -> tuple[Trial, DynamoUse]:
    def work() -> tuple[Trial, DynamoUse]:
        trial = judge(watched := Watched(model), lab.backend)
        return replace(trial, remarks=(*model.remarks, *watched.remarks)), watched.use

    (result,) = lab.attempt([work], full=True)
    return (death(result), DynamoUse()) if isinstance(result, Died) else result


def _of_sizes(model: TorchModel, verdict: Trial) -> list[str]:
    if not (resized := model.resized):
        return []
    if resized.call is None:
        return [f"No other size of {resized.dims} was tried: the model takes none of those nearby."]
    notes = [f"Call {resized.call + 1} was added to try another size of {resized.dims}."]
    if verdict.outcome in BUG_SHOWED and verdict.call == resized.call:
        cause = "A dimension is fixed or bounded by len(), by int() or by a branch on its size."
        notes.append(f"The build holds for your size, and not for that one. {cause}")
    return notes


# One more call, at another size. A build that fixes a dynamic dimension is right until it changes.

# Larger first: a tracer rightly refuses a size at which some later dimension would be 1.
SIZES: list[Callable[[int], int]] = [
    lambda size: size + 1,
    lambda size: size + 2,
    lambda size: size * 2,
    lambda size: size - 1,
    lambda size: size // 2,
]


def add_another_size(model: TorchModel) -> None:
    """For the dynamic dimensions that have one size in all of the user's calls."""
    call = model.example()
    untried = {name: dims for name in call.tensors() if (dims := _untried(name, call, model.calls))}
    if not untried:
        return
    words = ", ".join(f"{name}.shape[{dim}]" for name, dims in untried.items() for dim in dims)
    model.resized = Resized(words, None)
    for resize in SIZES:
        with suppress(Exception):  # the model does not take that size
            calls = [*model.calls, _resized(call, untried, resize)]
            # With a check on each index, since one that is out of range would spoil a GPU's process.
            if check_index_bounds(model.model, calls).outcome == "clean":
                model.calls, model.resized = calls, Resized(words, len(calls) - 1)
                return


def _untried(name: str, call: Call, calls: Sequence[Call]) -> list[int]:
    versions = [tensors[name] for each in calls if name in (tensors := each.tensors())]
    return [
        dim
        for dim in dynamic_dims(call.tensors()[name])
        if len({x.shape[dim : dim + 1] for x in versions}) == 1
    ]


def _resized(call: Call, dims: dict[str, list[int]], resize: Callable[[int], int]) -> Call:
    copies = {}
    for name, tensor in call.tensors().items():
        new = tensor.detach()
        for dim in dims.get(name, ()):
            size = resize(tensor.shape[dim])
            if size < 2 or not is_in_marked_range(tensor, dim, size):
                raise ValueError(f"{name} cannot have that size")
            new = _stretched(new, dim, size)
        if name in dims:
            vars(new).update(copy.deepcopy(vars(tensor)))  # its marks
            copies[id(tensor)] = new
    return copy.deepcopy(call, copies)


def _stretched(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """New rows repeat the old ones. Those of floats are blends, since equal rows would make ties."""
    places, old = torch.arange(size, device=tensor.device), tensor.shape[dim]
    rows = tensor.index_select(dim, places % old)
    if not tensor.is_floating_point():
        return rows
    return rows * 0.75 + tensor.index_select(dim, (places + places // old) % old) * 0.25
