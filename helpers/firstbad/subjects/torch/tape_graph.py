"""A tape as a graph that the search can cut."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from firstbad.search.contracts import Backend, Draft, Given, Node, inputs_of, needed
from firstbad.subjects.torch import torch_repro
from firstbad.subjects.torch.gradients import leaf_name
from firstbad.subjects.torch.problem import Call, Mode, TorchProblem
from firstbad.subjects.torch.program import Program, makes_of, op_name, reads_of, withhold, write_program
from firstbad.subjects.torch.state import fresh
from firstbad.subjects.torch.tape import HOOK, Ref, Size, Step, Tape, merge, nested_leaves, nested_map, record
from firstbad.torch_compat import as_if, dynamic_dims, mark_dynamic

Moment = tuple[str, int]  # a value, and how many writes its memory has had
Copies = Mapping[Node, Sequence[str]]  # values to copy after a node, since a later one overwrites them
COPY_OF = "copy of "


class TapeGraph:
    def __init__(self, problem: TorchProblem, failing: int, traces_as: Sequence[str] = ()) -> None:
        self.stateless, self.mode = problem.stateless, problem.mode
        try:  # a model may take another path for a tracer, and that is the one that the backend builds
            with as_if(*traces_as):
                tapes, probes = _record_all(problem)
        except Exception:
            tapes, probes = _record_all(problem)
        steps = merge(tapes + probes)
        if steps is None:
            tapes, probes, steps = [tapes[failing]], [], tapes[failing].steps
        self.tape, self.tapes, self.steps, self._all_tapes = tapes[0], tapes, steps, tapes + probes
        self.outputs = set(self.tape.outputs)
        self._values: dict[Moment, list[torch.Tensor]] = {}
        self._written = {storage for step in steps for storage in step.writes}
        self._moments: list[dict[str, Moment]] = []
        writes: Counter[str] = Counter()
        for step in steps:
            self._moments.append({name: (name, writes[self._storage(name)]) for name in reads_of(step)})
            writes.update(step.writes)
        nodes = [self._node(index, step) for index, step in enumerate(steps)]
        self.nodes = needed(nodes, self.outputs, always=lambda node: steps[node.index].has_effect)

    def _storage(self, name: str) -> str:
        return self.tape.layouts[name].storage

    def _node(self, index: int, step: Step) -> Node:
        def form(value: Any) -> Any:
            if not isinstance(value, Ref | Size):
                return value
            layout = self.tape.layouts[value.name]
            return layout.shape, layout.stride, layout.dtype, layout.needs_grad, value.name in self.tape.held

        return Node(
            index,
            op_name(step),
            tuple(dict.fromkeys(reads_of(step))),
            tuple(makes_of(step)),
            step.place.scope or ("",),
            step.place.source,
            step.place.code,
            form=repr(
                (step.name, nested_map(form, (step.args, step.kwargs)), step.autocast, step.stops_gradients)
            ),
            is_view=step.is_view,
            lowered=step.lowered,
            gradients=tuple(leaf_name(known) for x in reads_of(step) if (known := self.tape.names.get(x))),
        )

    def can_judge(self, value: str) -> bool:
        return True

    def prepare(self, nodes: Sequence[Node]) -> None:
        self._compute({moment for node in nodes for moment in self._moments[node.index].values()})

    def _compute(self, moments: set[Moment]) -> None:
        """Play the tape as far as is needed, and keep only these values."""
        missing = {each for each in moments - self._values.keys() if each[1] or each[0] not in self.tape.held}
        if not missing:
            return
        end = max(at for at, reads in enumerate(self._moments) if missing.intersection(reads.values())) + 1
        last_read = {name: at for at, reads in enumerate(self._moments[:end]) for name in reads}
        found: dict[Moment, list[torch.Tensor]] = {moment: [] for moment in missing}
        for call, tape in enumerate(self.tapes):
            outside = tape.inputs | tape.held
            live = outside | fresh(
                {name: x for name, x in outside.items() if self._storage(name) in self._written}
            )
            for at, step in enumerate(self.steps[:end]):
                for name, moment in self._moments[at].items():
                    if moment in missing and len(found[moment]) == call:
                        found[moment].append(self._safe(name, live[name]))
                if at + 1 < end and step.name != HOOK:
                    _play(step, live)
                for name in self._moments[at]:
                    if last_read[name] == at:
                        del live[name]
        self._values |= found

    def _safe(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return fresh(tensor) if self._storage(name) in self._written else tensor

    def program(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[str],
        copies: Copies | None = None,
        shared: bool = False,
    ) -> tuple[Program, list[str]]:
        """The program, and the names of all that it returns. One that is `shared` holds no data."""
        steps, copies = [], copies or {}
        for node in nodes:
            steps.append(step := self.steps[node.index])
            steps += [_copying(name, step) for name in copies.get(node, ())]
        written = {storage for step in steps for storage in step.writes}
        # The model's own inputs and buffers are written in place. An activation is not part of the contract.
        own = {self._storage(name) for name in (*self.tape.inputs, *self.tape.held)}
        outside = [name for name in inputs_of(nodes) if name not in self.tape.held]
        private = [
            name for name in outside if self._storage(name) in written - (set() if self.stateless else own)
        ]
        returned = list(dict.fromkeys([*outputs, *private]))
        if not returned and (self.stateless or not written):
            returned = [(nodes[-1].makes or nodes[-1].reads)[0]]
        copied = set(chain(*copies.values()))
        results = [COPY_OF + name if name in copied else name for name in returned]
        steps, withheld = withhold(self.tape, steps) if shared else (steps, {})
        return replace(write_program(self.tape, steps, results, private), withheld=withheld), returned

    def values(self, nodes: Sequence[Node], given: Given | None = None) -> list[dict[str, torch.Tensor]]:
        """For each call, what the nodes read from outside."""
        moments: dict[str, Moment] = {}
        for node in reversed(nodes):
            moments |= self._moments[node.index]
        names = inputs_of(nodes)
        tapped = {name: self._laid_out(name, given) for name in names if given and name in given.values}
        self._compute({moments[name] for name in names if name not in tapped})
        calls = []
        for call in [given.call] if given else range(len(self.tapes)):
            known = {
                name: self._values[moments[name]][call] for name in names if moments[name] in self._values
            }
            found = self.tapes[call].held | known | tapped
            calls.append({name: found[name] for name in names})
        return calls

    def _laid_out(self, name: str, given: Given) -> torch.Tensor:
        """A backend's value with eager's strides, which a later view may rely on."""
        value, layout = given.values[name], self.tapes[given.call].layouts[name]
        if value.shape != layout.shape or 0 in layout.stride or value.stride() == layout.stride:
            return value
        return value.new_empty_strided(layout.shape, layout.stride).copy_(value)

    def varying(self, name: str) -> list[int]:
        shapes = [tape.layouts[name].shape for tape in self._all_tapes]
        dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
        return dims or (dynamic_dims(self.tape.inputs[name]) if name in self.tape.inputs else [])

    def cut(self, nodes: Sequence[Node], outputs: Sequence[str], given: Given | None = None) -> TorchProblem:
        return self._problem(*self.program(nodes, outputs), self.values(nodes, given))

    def tapped(self, groups: Sequence[Sequence[Node]], taps: Sequence[Sequence[str]]) -> TorchProblem:
        nodes = list(chain(*groups))
        last_write = {storage: node.index for node in nodes for storage in self.steps[node.index].writes}
        copies = {
            group[-1]: [name for name in names if last_write.get(self._storage(name), -1) > group[-1].index]
            for group, names in zip(groups, taps, strict=True)
        }
        return self._problem(*self.program(nodes, list(chain(*taps)), copies), self.values(nodes))

    def _problem(
        self, program: Program, returned: list[str], values: list[dict[str, torch.Tensor]]
    ) -> TorchProblem:
        module = program.module({name: self._safe(name, values[0][name]) for name in program.held})
        calls = [
            Call(tuple(mark_dynamic(self._as_an_input(x, each[x]), self.varying(x)) for x in program.inputs))
            for each in values
        ]
        return TorchProblem(module, calls, returned, self.stateless, self.mode)

    def _as_an_input(self, name: str, value: torch.Tensor) -> torch.Tensor:
        needs_grad = self.mode.gradients and self.tape.layouts[name].needs_grad and value.is_floating_point()
        return value.detach().requires_grad_(needs_grad)

    def drafts(self, nodes: Sequence[Node], outputs: Sequence[str], backend: Backend) -> Iterator[Draft]:
        program, _ = self.program(nodes, outputs, shared=True)
        dynamic = {name: [] if backend.compiles_each_shape else self.varying(name) for name in program.inputs}
        writes = any(self.steps[node.index].writes for node in nodes) and not self.stateless
        values = [
            each | {name: self._as_an_input(name, each[name]) for name in program.inputs}
            for each in self.values(nodes)
        ]
        return torch_repro.drafts(program, values, dynamic, backend, nodes, writes, self.mode)


def _copying(name: str, after: Step) -> Step:
    result = Ref(COPY_OF + name)
    return Step(torch.clone, (Ref(name),), {}, result, (), (), False, after.autocast, after.place)


def _play(step: Step, live: dict[str, torch.Tensor]) -> None:
    def look_up(value: Any) -> Any:
        if isinstance(value, Size):
            return value.of(live[value.name].shape)
        return live[value.name] if isinstance(value, Ref) else value

    device, dtype = step.autocast or ("cpu", None)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=bool(step.autocast)):
        result = step.function(*nested_map(look_up, step.args), **nested_map(look_up, step.kwargs))
    if step.result is not None:
        live |= {
            ref.name: x
            for ref, x in zip(nested_leaves(step.result), nested_leaves(result), strict=True)
            if ref
        }


def _record_all(problem: TorchProblem) -> tuple[list[Tape], list[Tape]]:
    tapes = [record(problem.model, call, problem.mode) for call in problem.calls]
    return tapes, _at_another_size(problem.model, problem.calls[0], problem.mode) if len(tapes) == 1 else []


def _at_another_size(model: torch.nn.Module, call: Call, mode: Mode) -> list[Tape]:
    """With one input and a dynamic mark, a second run shows which sizes follow from the marked one."""

    def resized(grow: Any, value: Any) -> Any:
        for dim in dynamic_dims(value) if isinstance(value, torch.Tensor) else ():
            size = value.shape[dim]
            value = value.index_select(dim, torch.arange(grow(size), device=value.device) % size)
        return value

    if any(map(dynamic_dims, call.tensors().values())):
        for grow in (lambda size: size + 2, lambda size: size * 2, lambda size: size // 2):
            try:
                return [
                    record(model, Call(*nested_map(partial(resized, grow), (call.args, call.kwargs))), mode)
                ]
            except Exception:
                continue  # the model does not take that size
    return []
