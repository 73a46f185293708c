"""A torch model with its calls: what eager gives, and what a backend gives."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from firstbad.locate.backend import Backend
from firstbad.locate.expected import AFTER_THE_CALL, Expected, Leaves
from firstbad.locate.isolate import can_fork
from firstbad.locate.leaves import is_array, leaves
from firstbad.torch_compat import dynamic_dims, forget_compile_threads, mark_dynamic, no_cached_graphs
from firstbad.torch_graphs.reference import expect, expect_of_a_piece
from firstbad.torch_graphs.shadow import Shadow
from firstbad.torch_graphs.state import fresh, frozen, restoring, state_of, tensors_in

STATE, INPUT = f"{AFTER_THE_CALL}model.", AFTER_THE_CALL


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> dict[str, torch.Tensor]:
        return tensors_in(self.args, "args") | tensors_in(self.kwargs, "kwargs")


class TorchProblem:
    def __init__(
        self,
        model: torch.nn.Module,
        calls: Sequence[Call],
        names: Sequence[str] | None = None,
        stateless: bool = False,
    ) -> None:
        """`names` labels the outputs of a piece.

        If `stateless`, each call starts afresh and side effects pass.
        """
        self.model, self.calls, self.names, self.stateless = model, list(calls), names, stateless
        self.remarks: list[str] = []
        self._expected: list[Expected] | None = None
        self._changed: set[str] = set()  # the state that eager writes to

    def expected(self) -> list[Expected]:
        if self._expected is None:
            self._expected = (expect if self.names is None else expect_of_a_piece)(self.run_eager)
        return self._expected

    def run_eager(self, shadow: Shadow) -> Iterator[Leaves]:
        for calls in [[call] for call in self.calls] if self.stateless else [self.calls]:
            with restoring(self.model) as shadow.before_write, torch.no_grad():
                for call in map(fresh, calls):
                    before = state_of(self.model)
                    with shadow:
                        output = self.model(*call.args, **call.kwargs)
                    state = state_of(self.model)
                    self._changed |= {
                        name
                        for name, tensor in state.items()
                        if before.get(name) is not tensor or shadow.wrote_to(tensor)
                    }
                    yield self.leaves_of(output, call, state)

    def run(self, backend: Backend) -> Iterator[Leaves]:
        expected = self.expected()
        loud = torch._dynamo.config.patch(
            suppress_errors=False
        )  # or a crash would fall back to eager, and pass
        with restoring(self.model), no_cached_graphs(), loud, torch.no_grad():
            model, compiled = self.build(backend)
            self.remarks = backend.remarks(compiled)
            for call, wanted in zip(map(fresh, self.calls), expected, strict=True):
                output = compiled(*call.args, **call.kwargs)
                # A backend may keep the state in a module of its own.
                state = state_of(model) | (
                    state_of(compiled) if isinstance(compiled, torch.nn.Module) else {}
                )
                found = self.leaves_of(output, call, state)
                if backend.flattens:
                    found = _by_position(found, wanted.eager)
                yield {
                    name: frozen(leaf)
                    for name, leaf in found.items()
                    if name in wanted.eager or not name.startswith(INPUT)
                }

    def build(self, backend: Backend) -> tuple[torch.nn.Module, Callable[..., Any]]:
        model = self.model if can_fork() else copy.deepcopy(self.model)  # a fork is its own copy
        forget_compile_threads()
        example = fresh(self.example())
        given = {
            "dynamic_shapes": self.dynamic_shapes(example),
            "calls": [(x.args, x.kwargs) for x in self.calls],
        }
        return model, backend.build(model, args=example.args, kwargs=example.kwargs, **given)

    def example(self) -> Call:
        """The call to trace with. Export would take a dynamic size of 0 or 1 for a constant."""

        def is_general(call: Call) -> bool:
            return all(each.shape[dim] > 1 for each in call.tensors().values() for dim in dynamic_dims(each))

        return next(filter(is_general, self.calls), self.calls[0])

    @property
    def is_dynamic(self) -> bool:
        return any(map(dynamic_dims, self.example().tensors().values()))

    def dynamic_shapes(self, call: Call) -> Any:
        if not self.is_dynamic:
            return None
        shapes = torch.export.ShapesCollection()
        for tensor in call.tensors().values():
            if dims := dynamic_dims(tensor):
                shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
        return shapes.dynamic_shapes(self.model, call.args, call.kwargs)

    def leaves_of(self, output: Any, call: Call, state: dict[str, torch.Tensor]) -> dict[str, Any]:
        found = leaves(output)
        if self.names is not None and len(found) == len(self.names):
            found = dict(zip(self.names, found.values(), strict=True))
        if self.stateless:
            return found
        found |= {STATE + name: state[name] for name in sorted(self._changed) if name in state}
        return found | {INPUT + name: tensor for name, tensor in call.tensors().items()}


def cast(
    model: torch.nn.Module, calls: Sequence[Call], dtype: torch.dtype
) -> tuple[torch.nn.Module, list[Call]]:
    """Cast the model in place, and make copies of the calls to match."""

    def cast_call(call: Call) -> Call:
        floats = [each for each in call.tensors().values() if each.is_floating_point()]
        copies = {id(each): mark_dynamic(each.detach().to(dtype), dynamic_dims(each)) for each in floats}
        return copy.deepcopy(call, copies)

    return model.to(dtype), list(map(cast_call, calls))


def _by_position(found: dict[str, Any], eager: Leaves) -> dict[str, Any]:
    """Give a flattened output eager's names. An exporter may drop the plain numbers and strings."""
    effects = {name: leaf for name, leaf in found.items() if name.startswith(INPUT)}
    outputs = [leaf for name, leaf in found.items() if name not in effects]
    names = [name for name in eager if not name.startswith(INPUT)]
    if all(name in found for name in names):
        return found
    for kept in (names, [name for name in names if is_array(eager[name])]):
        if len(kept) == len(outputs):
            return {name: eager[name] for name in names} | dict(zip(kept, outputs, strict=True)) | effects
    return found
