"""Judge a torch model as its user compiles it: really compiled, and at more than one size."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import torch

from firstbad.backends.custom import CompiledParts
from firstbad.checks import check_index_bounds
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.expected import Leaves
from firstbad.judge.leaves import SideEffect
from firstbad.judge.outcomes import Verdict, shorten
from firstbad.pipeline import causes
from firstbad.pipeline.compiled import Compiled
from firstbad.records import BUG_SHOWED, Culprit, Repro
from firstbad.search.contracts import Backend, Draft, module_of
from firstbad.search.locate import Fault, guilty_modules, without_artefacts
from firstbad.search.repro import first_confirmed, try_draft
from firstbad.subjects.torch import source_repro
from firstbad.subjects.torch.model import Resized, TorchModel
from firstbad.subjects.torch.problem import Call
from firstbad.torch_compat import (
    DynamoUse,
    dynamic_dims,
    is_in_marked_range,
    recompile_limit,
    watching_dynamo,
)
from firstbad.workers import Died, tell

MOST_RECOMPILES, MOST_BUILDS_TO_SHRINK = 4096, 40
RIGHT_SO_FAR = "The same ONNX is right on ONNX Runtime, which says nothing of the engine's numbers."
NOTHING_COMPILED = (
    "torch.compile compiled nothing, so there is nothing to judge. "
    "Check TORCHDYNAMO_DISABLE, torch.compiler.disable and torch.compiler.set_stance."
)
PAST_THE_LIMIT = "These calls pass Dynamo's limit on recompiling, and your program runs the rest in eager."
AS_IT_IS = (
    "The model calls a function that is compiled already, and was run as it is, with only that compiled."
)


class CompiledTorch(Compiled):
    model: TorchModel

    def check_reference(self) -> Diagnosis | None:
        add_another_size(self.model)
        return super().check_reference()

    def first_build(self) -> tuple[Verdict, list[str]]:
        verdict, runner = self._as_the_user_compiles(), self.runner
        if verdict.outcome == "skipped" and (rest := runner.backend.without_the_engine()):
            tell("judging the export by itself")
            if (export := runner.trial(self.model, rest, full=True)).outcome == "wrong":
                runner.backend = rest
                return export, [f"This is the export's result on ONNX Runtime. {verdict.detail}"]
            if export.outcome == "clean":
                return verdict, [RIGHT_SO_FAR]
        return verdict, []

    def _as_the_user_compiles(self) -> Verdict:
        """Compiling the whole would swallow a compiled function that it calls, and its settings."""
        model, runner = self.model, self.runner
        if model.calls_compiled is not None and not (self.request.backend_is_named or model.compiled_with):
            whole, runner.backend = runner.backend, CompiledParts({}, model.calls_compiled)
            if (verdict := self._really_compiled()).outcome != "clean":
                return replace(verdict, remarks=(*verdict.remarks, AS_IT_IS))
            runner.backend = whole
        return self._really_compiled()

    def _really_compiled(self) -> Verdict:
        """Code that Dynamo left in eager agrees with eager, which proves nothing."""
        verdict, use = self._build()
        if verdict.outcome == "clean" and use.hit_the_limit:
            tell("building the model with no limit on recompiling")
            self.settings.enter_context(recompile_limit(MOST_RECOMPILES))
            verdict, use = self._build()
            if verdict.outcome == "clean" and use.hit_the_limit:
                advice = "Raise the `recompile_limit` of torch.compile, or give fewer calls."
                raise SetupError(f"{PAST_THE_LIMIT} {advice}")
            lifted = f"{PAST_THE_LIMIT} The limit was lifted here, so that every call is compiled."
            verdict = replace(verdict, remarks=(*verdict.remarks, lifted))
        if verdict.outcome == "clean" and use.asked and not use.graphs_run:
            raise SetupError(NOTHING_COMPILED)
        if isinstance(self.runner.backend, CompiledParts) and verdict.outcome in BUG_SHOWED:
            self.runner.backend = self.runner.backend.whole  # a piece of the model has none of those modules
        return replace(verdict, remarks=(*verdict.remarks, *_of_sizes(self.model, verdict)))

    def _build(self) -> tuple[Verdict, DynamoUse]:
        result = self.runner.attempt(partial(_watching_dynamo, self.model, self.runner.backend))
        return (Verdict.of_death(result), DynamoUse()) if isinstance(result, Died) else result

    def outside_the_operations(self, found: Diagnosis) -> Diagnosis | None:
        if whole := causes.outside_the_operations(self.runner, self.model, self.verdict, found):
            return whole
        super().outside_the_operations(found)
        branch = causes.branch_on_a_size(self.runner, self.model, self.pieces.graph.nodes, self.verdict)
        return replace(found, culprits=[branch], notes=[*found.notes, causes.NEXT_STEP]) if branch else None

    def without_artefacts(self, faults: list[Fault]) -> list[Fault]:
        return without_artefacts(self.runner, self.model, super().without_artefacts(faults), self.verdict)

    def guilty_modules(self) -> list[Fault]:
        return guilty_modules(self.runner, self.model, self.pieces.graph.nodes, self.verdict)

    def sharpened(self, culprits: list[Culprit], notes: list[str]) -> list[Culprit]:
        line = self.verdict.failure and causes.innermost_line(self.verdict.failure, self.pieces.graph.nodes)
        if line and all(each.source != shorten(line[0]) for each in culprits):
            notes.append(f"The model's innermost line in the traceback is {shorten(line[0])}: {line[1]}")
        for at, kernel in enumerate(causes.lying_kernels(self.model, self.faults, self.verdict)):
            if kernel:
                culprits[at] = replace(kernel, outcome=culprits[at].outcome)
                notes.append(f"Mend the fake kernel of {kernel.ops[0]}: {kernel.detail}.")
        return culprits

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        found = super().repro(meanwhile)
        if found and found.confirmed or self.verdict.hung:
            return found
        with suppress(source_repro.CannotSpell):
            return self._from_the_source(self.faults[0], meanwhile) or found
        return found

    def _from_the_source(self, fault: Fault, meanwhile: Callable[[], object]) -> Repro | None:
        name = (module_of(fault.nodes) if fault.module is None else fault.module) or ""
        if not (fault.nodes and self.model.has_module(name)):
            return None
        tell("writing a repro from the module's own source")
        runner, part, bug = self.runner, self.model.part(name), fault.trial
        writes = bool(bug.comparison and isinstance(bug.comparison.name, SideEffect))

        def draft(source: source_repro.Source) -> Draft:
            return source_repro.draft_of(source, part, runner.backend, fault.nodes, writes)

        def shows(source: source_repro.Source) -> bool:
            return bool(try_draft(runner, draft(source), bug, is_full=False))

        source = next(filter(shows, source_repro.sources_of(self.model.model.get_submodule(name))), None)
        if not (whole := source):
            return None
        last_build = runner.builds + MOST_BUILDS_TO_SHRINK
        while smaller := next(
            filter(shows, islice(source.smaller(), max(last_build - runner.builds, 0))), None
        ):
            source = smaller
        repro = first_confirmed(
            runner, map(draft, [source] if source is whole else [source, whole]), bug, False, meanwhile
        )
        return replace(repro, holds_code=True) if repro and repro.confirmed else None

    def last_words(self, found: Diagnosis) -> list[str]:
        is_a_branch = not found.workaround and causes.OF_DATA.search(self.verdict.detail)
        return [*super().last_words(found), *([causes.NEXT_STEP] if is_a_branch else [])]


def _watching_dynamo(model: TorchModel, backend: Backend) -> tuple[Verdict, DynamoUse]:
    use, counts = DynamoUse(), [0]

    def run() -> Iterator[Leaves]:
        with watching_dynamo(use):
            for found in model.run(backend):
                counts.append(use.graphs_run)
                yield found

    verdict = Verdict.of(list(map(backend.yardstick, model.expected())), run())
    in_eager = [str(call) for call in range(1, len(counts)) if counts[call] == counts[call - 1]]
    if in_eager and use.asked and "exporting" not in backend.traits.traces_as:
        model.remarks.append(f"No compiled code ran in call {', '.join(in_eager)}.")
    return replace(verdict, remarks=tuple(model.remarks)), use


def _of_sizes(model: TorchModel, verdict: Verdict) -> list[str]:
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
                model.replace_calls(calls)
                model.resized = Resized(words, len(calls) - 1)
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
