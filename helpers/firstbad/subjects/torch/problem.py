"""A torch model with its calls: what eager gives, and what a backend gives."""

import copy
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.leaves import (
    Gradient,
    Input,
    Nothing,
    Opaque,
    SideEffect,
    State,
    is_array,
    leaves,
)
from firstbad.search.contracts import Backend
from firstbad.search.recipe import Form
from firstbad.subjects.torch.gradients import behind_a_loss, gradients_of, reached_from
from firstbad.subjects.torch.reference import expect, expect_of_a_piece
from firstbad.subjects.torch.shadow import Shadow
from firstbad.subjects.torch.state import (
    PythonState,
    fresh,
    frozen,
    private_copy,
    restoring,
    state_of,
    tensors_in,
    watch_for_writes,
    watch_output,
    watch_plain_inputs,
)
from firstbad.torch_compat import (
    crashes_are_raised,
    dynamic_dims,
    forget_compile_threads,
    mark_dynamic,
    new_graph_caches,
    not_compiling,
    unmark,
)
from firstbad.torch_settings import own_random_state
from firstbad.workers import runs_in_place

AFTER = "after the call, "
OVERWRITE = SideEffect(f"{AFTER}a write to the output of the call before")
OWN_WEIGHTS = (
    "The backend trains copies of the weights, whose gradients cannot be told apart. "
    "Return a module that holds them under the model's names."
)
MOST_NAMED = 8


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> dict[str, torch.Tensor]:
        return tensors_in(self.args, "args") | tensors_in(self.kwargs, "kwargs")

    def watch(self) -> Callable[[], dict[str, Any]]:
        return watch_plain_inputs(vars(self))


@dataclass(frozen=True)
class Mode:
    """How a model is run."""

    gradients: bool = False  # with a backward pass after each call
    is_seeded: bool = False  # each call draws the same random numbers, on both sides

    @contextmanager
    def calling(self) -> Iterator[None]:
        torch.clear_autocast_cache()  # its casts of the weights belong to an earlier run
        with own_random_state() if self.is_seeded else nullcontext(), torch.set_grad_enabled(self.gradients):
            if self.is_seeded:
                torch.manual_seed(0)
            yield


INFERENCE = Mode()


class TorchProblem:
    def __init__(
        self,
        model: torch.nn.Module,
        calls: Sequence[Call],
        names: Sequence[str] | None = None,
        stateless: bool = False,
        mode: Mode = INFERENCE,
    ) -> None:
        """`names` labels the outputs of a piece.

        If `stateless`, each call starts afresh and side effects pass.
        """
        self.model, self.calls, self.names, self.stateless = model, list(calls), names, stateless
        self.starts_afresh, self.mode = stateless, mode
        self._outside: list[torch.Tensor] | None = None  # what needs a gradient, and is not in the model
        self.remarks: list[str] = []
        self._expected: list[Expected] | None = None
        self._changed: set[str] = set()  # the state that eager writes to
        self._python_writes: set[int] = set()  # the calls in which it changes a counter, a list or the like
        self._reuses_outputs = False
        self._covered: set[str] | None = set()  # outputs that start no backward pass. None asks eager
        self.trains_a_copy = False  # the last backward pass reached weights that are not the model's

    def expected(self) -> list[Expected]:
        if self._expected is None:
            self._expected = (expect if self.names is None else expect_of_a_piece)(self.run_eager)
        return self._expected

    def run_eager(self, shadow: Shadow) -> Iterator[Leaves]:
        for calls in [[call] for call in self.calls] if self.starts_afresh else [self.calls]:
            with restoring(self.model) as shadow.before_write, torch.no_grad():
                is_overwritten = watch_output(None)
                for number, call in enumerate(map(fresh, calls)):
                    before, in_python, changes = state_of(self.model), PythonState(self.model), call.watch()
                    with not_compiling(), self.mode.calling(), shadow:
                        output = self.model(*call.args, **call.kwargs)
                        gradients = self.gradients(
                            state_of(self.model), call, leaves(output) if self.mode.gradients else {}
                        )
                    self._reuses_outputs |= is_overwritten()
                    is_overwritten = watch_output(output if number + 1 < len(calls) else None)
                    state = state_of(self.model)
                    self._changed |= {
                        name
                        for name, tensor in state.items()
                        if before.get(name) is not tensor or shadow.wrote_to(tensor)
                    }
                    if in_python.has_changed() or any(map(shadow.wrote_to, in_python.tensors)):
                        self._python_writes.add(number)
                    yield self.leaves_of(output, call, state, changes()) | gradients

    def gradients(self, state: Leaves, call: Call, outputs: Leaves) -> dict[str, torch.Tensor]:
        if not self.mode.gradients:
            return {}
        if self._covered is None:
            self._covered = behind_a_loss(outputs)
        roots = [x for name, x in outputs.items() if name not in self._covered]
        tensors = {**state, **call.tensors()}
        known = set(map(id, [*tensors.values(), *(self._outside or ())]))
        unknown = [each for each in reached_from(roots) if id(each) not in known]
        if self._outside is None:  # as for a function that closes over a module
            self._outside = unknown
        outside = {f"tensor {at + 1} from outside the model": x for at, x in enumerate(self._outside)}
        found = gradients_of(roots, tensors | outside)
        self.trains_a_copy = bool(unknown) and unknown is not self._outside
        return found

    def _gradients_like(self, eager: Leaves, state: Leaves, call: Call, output: Any) -> dict[str, Any]:
        """A build may give its outputs as a flat list, and zeros for a weight that no output needs."""
        if not self.mode.gradients:
            return {}
        outputs = leaves(output)
        names = [name for name in eager if not isinstance(name, SideEffect | Gradient)]
        if self.names is None and len(names) == len(outputs) and outputs.keys() != set(names):
            outputs = dict(zip(names, outputs.values(), strict=True))
        found = self.gradients(state, call, outputs)
        if self.trains_a_copy and any(isinstance(x, Gradient) and x not in found for x in eager):
            raise SetupError(OWN_WEIGHTS)
        return {name: x for name, x in found.items() if name in eager or x.any()}

    def run(self, backend: Backend) -> Iterator[Leaves]:
        expected = self.expected()
        with restoring(self.model), new_graph_caches(), crashes_are_raised(), torch.no_grad():
            own = set() if self.stateless else state_of(self.model).keys() - self._changed
            before = random.getstate()
            with torch.set_grad_enabled(self.mode.gradients):
                model, compiled = self.build(backend)
            random.setstate(before)  # so that the calls draw what they drew in eager
            self.remarks = backend.remarks(compiled)
            # After the build, which may fold or quantise the weights as it likes.
            written = watch_for_writes({k: x for k, x in _state(model, compiled).items() if k in own})
            is_overwritten = watch_output(None)
            for call, wanted in zip(map(fresh, self.calls), expected, strict=True):
                if backend.compiles_each_shape:
                    unmark(call.tensors().values())
                changes = call.watch()
                with self.mode.calling():
                    output = compiled(*call.args, **call.kwargs)
                    gradients = self._gradients_like(wanted.eager, _state(model, compiled), call, output)
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()  # or this call's error would be raised later
                state, changed = _state(model, compiled), {} if self.stateless else changes()
                out_of_sight = self._out_of_sight(backend)
                found = self.leaves_of(
                    output, call, {k: x for k, x in state.items() if k not in out_of_sight}, changed
                )
                found = {k: x for k, x in found.items() if k in wanted.eager or not isinstance(k, SideEffect)}
                hidden = [
                    path for name in out_of_sight if (path := State(f"{AFTER}model.{name}")) in wanted.eager
                ]
                found |= {path: wanted.eager[path] for path in hidden}
                if backend.traits.flattens:
                    found = self._with_eagers_names(output, found, wanted.eager, backend)
                found |= gradients
                found |= {State(f"{AFTER}a write to model.{x}"): "a write" for x in written(state)}
                found |= {
                    Input(f"{AFTER}a write to {x}"): "a write"
                    for x in changed
                    if AFTER + x not in wanted.eager
                }
                if is_overwritten() and not self._reuses_outputs:
                    found[OVERWRITE] = "a write"
                is_overwritten = watch_output(output if len(self.calls) > 1 else None)
                yield {name: frozen(leaf) for name, leaf in found.items()}

    def _out_of_sight(self, backend: Backend) -> set[str]:
        """The state that this build does not show. Only the outputs of later calls can judge it."""
        if "exporting" not in backend.traits.traces_as or self.stateless:
            return set()
        registered = chain(
            self.model.named_buffers(remove_duplicate=False),
            self.model.named_parameters(remove_duplicate=False),
        )
        names = self._changed - (set() if backend.traits.hides_state else dict(registered).keys())
        if names:
            listed = ", ".join(sorted(names)[:MOST_NAMED])
            self._remark(f"The build does not show the state {listed}, so the next call's outputs judge it.")
        return names

    def _remark(self, text: str) -> None:
        self.remarks = list(dict.fromkeys([*self.remarks, text]))

    def _with_eagers_names(
        self, output: Any, found: Leaves, eager: Leaves, backend: Backend
    ) -> dict[str, Any]:
        """Match a flat list of tensors by position. Any other output must have eager's own names."""
        effects = {name: leaf for name, leaf in found.items() if isinstance(name, SideEffect)}
        outputs = {name: leaf for name, leaf in found.items() if name not in effects}
        names = [name for name in eager if not isinstance(name, SideEffect | Gradient)]
        if list(map(_words, outputs)) == list(map(_words, names)):  # as with a dict in place of a dataclass
            return dict(zip(names, outputs.values(), strict=True)) | effects
        listed = output if type(output) in (list, tuple) else [output]
        is_flat = all(is_array(x) or isinstance(x, int | float | str | None) for x in listed)
        if not is_flat or (outputs.keys() < set(names) and not backend.traits.drops_constants):
            return dict(found)
        choices = [names, [name for name in names if not isinstance(eager[name], Nothing)]]
        if backend.traits.drops_constants:
            choices.append([name for name in names if is_array(eager[name])])
        kept = next((each for each in choices if len(each) == len(outputs)), None)
        if kept is None:
            return dict(found)
        if dropped := [name for name in names if name not in kept]:
            self._remark(
                f"Not compared, since the build returns no such part: {', '.join(dropped[:MOST_NAMED])}."
            )
        return (
            {name: eager[name] for name in names} | dict(zip(kept, outputs.values(), strict=True)) | effects
        )

    def unread(self) -> list[str]:
        """The parts of the output that cannot be compared."""
        found = (item for each in self.expected() for item in each.eager.items())
        return list(dict.fromkeys(f"{name} ({leaf})" for name, leaf in found if isinstance(leaf, Opaque)))

    def to_change(self) -> torch.nn.Module:
        """A worker's model is a copy already."""
        return private_copy(self.model) if runs_in_place() else self.model

    def build(self, backend: Backend) -> tuple[torch.nn.Module, Callable[..., Any]]:
        model = self.to_change()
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
    def form(self) -> Form:
        example = self.example()
        return Form(any(map(dynamic_dims, example.tensors().values())), bool(example.kwargs))

    def dynamic_shapes(self, call: Call) -> Any:
        if not self.form.is_dynamic:
            return None
        shapes = torch.export.ShapesCollection()
        for tensor in call.tensors().values():
            if dims := dynamic_dims(tensor):
                shapes[tensor] = dict.fromkeys(dims, torch.export.Dim.AUTO)
        return shapes.dynamic_shapes(self.model, call.args, call.kwargs)

    def leaves_of(
        self, output: Any, call: Call, state: dict[str, torch.Tensor], changed: dict[str, Any]
    ) -> dict[str, Any]:
        found = leaves(output)
        if self.names is not None and len(found) == len(self.names):
            found = dict(zip(self.names, found.values(), strict=True))
        if self.stateless:
            return found
        effects: list[Any] = [(State, f"model.{x}", state[x]) for x in sorted(self._changed) if x in state]
        effects += [(Input, name, x) for name, x in (call.tensors() | changed).items()]
        for kind, name, value in effects:
            found |= {kind(path): leaf for path, leaf in leaves(value, AFTER + name).items()}
        return found


def cast(
    model: torch.nn.Module, calls: Sequence[Call], dtype: torch.dtype
) -> tuple[torch.nn.Module, list[Call]]:
    """Cast the model in place, and make copies of the calls to match."""

    def cast_call(call: Call) -> Call:
        floats = [each for each in call.tensors().values() if each.is_floating_point()]
        copies = {id(each): mark_dynamic(each.detach().to(dtype), dynamic_dims(each)) for each in floats}
        return copy.deepcopy(call, copies)

    return model.to(dtype), list(map(cast_call, calls))


def _state(model: torch.nn.Module, compiled: Any) -> dict[str, torch.Tensor]:
    """A backend may keep the state in a module of its own."""
    return state_of(model) | (state_of(compiled) if isinstance(compiled, torch.nn.Module) else {})


def _words(name: str) -> list[str]:
    return re.findall(r"[^\[\].']+", name)
