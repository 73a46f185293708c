"""Record the torch calls that a model makes in eager.

The tape is independent of every tracer under test, so it exists for models that export rejects, and it runs
through graph breaks. It holds the calls as the user wrote them, which lets a repro read like their code.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import combinations
from math import prod
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.judge.outcomes import user_line
from firstbad.search.stand_ins import literals_in
from firstbad.subjects.torch.hooks import EachCall, EachOperation, Place, locating
from firstbad.subjects.torch.problem import Call, Mode
from firstbad.subjects.torch.state import fresh, restoring, state_of, tensors_in
from firstbad.torch_compat import not_compiling, outside_torch_function_mode
from firstbad.torch_settings import autocast_now

# These hand a tensor's value to Python, where a tracer cannot follow.
READS_VALUE = {
    "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose",
}  # fmt: skip


HOOK = "register_hook"


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    storage: str  # the first value that lived in this memory
    needs_grad: bool = False


@dataclass
class Step:
    function: Any
    args: Any  # tensors are Refs
    kwargs: dict[str, Any]
    result: Any  # the same for what it returned; None for what is not a tensor
    writes: tuple[str, ...]  # storages
    lowered: tuple[str, ...]
    is_view: bool
    autocast: tuple[str, torch.dtype] | None
    place: Place
    literals: frozenset[Any] = frozenset()  # those of its arguments that are written in the model's source
    stops_gradients: bool = False  # it ran under no_grad, in a model whose gradients are judged

    @property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def has_effect(self) -> bool:
        return bool(self.writes) or self.name in (*READS_VALUE, HOOK)


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    layouts: dict[str, Layout] = field(default_factory=dict)
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    held: dict[str, torch.Tensor] = field(default_factory=dict)  # parameters, buffers and constants
    outputs: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # what the model or its call knows those values by


def function_name(function: Any) -> str:
    if function.__name__ in ("__get__", "__set__"):  # a property, such as .T
        return getattr(function.__self__, "__name__", "property")
    return function.__name__.partition(".")[0]


def nested_map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(nested_map(change, each) for each in value)
    if isinstance(value, dict):
        return {key: nested_map(change, each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*nested_map(change, (value.start, value.stop, value.step)))
    return change(value)


def nested_leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    nested_map(found.append, value)
    return found


class _Recorder:
    def __init__(
        self,
        model: torch.nn.Module,
        call: Call,
        before_write: Callable[[Any], None],
        here: Callable[[], Place],
    ) -> None:
        self.tape = Tape()
        self._here, self._has_gradients = here, torch.is_grad_enabled()
        self.place: Place | None = None  # set from the metadata of a loaded program
        self.names, self._storages = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._before_write = before_write
        self._state_names = {id(tensor): name for name, tensor in reversed(state_of(model).items())}
        for path, tensor in call.tensors().items():
            if tensor not in self.names:
                keyword = re.fullmatch(r"kwargs\['(\w+)'\]", path)
                name = self._name(tensor, keyword[1] if keyword else "x").name
                self.tape.inputs[name], self.tape.names[name] = fresh(tensor), path

    def _name(self, tensor: torch.Tensor, hint: str) -> Ref:
        name = f"{hint}#{len(self.tape.layouts)}"
        dense = tensor.layout == torch.strided and not tensor.is_nested
        storage = self._storages.setdefault(tensor.untyped_storage(), name) if dense else name
        shape, stride = (tuple(tensor.shape), tensor.stride()) if dense else ((), ())
        self.tape.layouts[name] = Layout(shape, stride, tensor.dtype, storage, tensor.requires_grad)
        self.names[tensor] = name
        return Ref(name)

    def _refer(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self.names:
            known = self._state_names.get(id(value))
            hint = known.rpartition(".")[2] if known else "constant"
            name = self._name(value, hint).name
            self.tape.held[name], self.tape.names[name] = value if known else fresh(value), known or ""
        return Ref(self.names[value])

    def visit(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, referred = function_name(function), nested_map(self._refer, (args, kwargs))
        ops: list[Any] = []
        written: list[torch.Tensor] = []

        def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            ops.append(op)
            return op(*args, **kwargs)

        def before_write(tensor: torch.Tensor) -> None:
            self._before_write(tensor)
            written.append(tensor)

        with EachOperation(run, before_write):
            result = function(*args, **kwargs)
        storages = (self._storages.get(each.untyped_storage()) for each in written)
        writes = tuple(dict.fromkeys(filter(None, storages)))
        makes_tensors = any(isinstance(each, torch.Tensor) for each in nested_leaves(result))
        changes_nothing = args and result is args[0] and not ops and name != "contiguous"
        if (makes_tensors or writes or name in (*READS_VALUE, HOOK)) and not changes_nothing:
            made = nested_map(lambda x: self._name(x, name) if isinstance(x, torch.Tensor) else None, result)
            step = Step(
                function,
                referred[0],
                referred[1],
                result=made if makes_tensors else None,
                writes=writes,
                lowered=tuple(dict.fromkeys(str(op.overloadpacket) for op in ops)),
                is_view=all(op.is_view for op in ops) and name not in (*READS_VALUE, HOOK),
                autocast=autocast_now(),
                place=self.place or self._here(),
                literals=self._literals(nested_leaves(referred)),
                stops_gradients=self._has_gradients and not torch.is_grad_enabled(),
            )
            self.tape.steps.append(step)
        return result

    def _literals(self, arguments: list[Any]) -> frozenset[Any]:
        wanted = {each for each in arguments if isinstance(each, int | float | complex | str)}
        if self.place:  # of a loaded program, only the line is left
            written = re.findall(r"(?<![\w.])\d+\.?\d*(?:e-?\d+)?", self.place.code)
            return frozenset(x for x in wanted if not isinstance(x, str) and abs(x) in map(float, written))
        found: set[Any] = set()
        frame: FrameType | None = sys._getframe(2)
        while wanted and frame and frame.f_code is not record.__code__:
            found |= wanted & literals_in(frame.f_code)
            frame = frame.f_back
        return frozenset(found)


class _LoadedProgram(torch.fx.Interpreter):
    """Runs a loaded .pt2, whose nodes remember the modules and lines that they came from."""

    def __init__(self, module: torch.fx.GraphModule, recorder: _Recorder) -> None:
        super().__init__(module)
        self.recorder = recorder

    def run_node(self, node: torch.fx.Node) -> Any:
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        scope = tuple(dict.fromkeys(["", *(path.partition("@")[0] for path in modules)]))
        self.recorder.place = Place(scope, *user_line(node.meta.get("stack_trace") or ""))
        return super().run_node(node)


@contextmanager
def _whole_functions(recorder: _Recorder, has_gradients: bool) -> Iterator[None]:
    """A custom autograd.Function is one step, or a piece would lose its backward."""
    plain = vars(torch.autograd.Function)["apply"]

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        bound = plain.__get__(None, kind)
        if not torch.overrides.has_torch_function((object(),)) or kind.__module__.startswith("torch."):
            return bound(*args, **kwargs)  # it is part of another step
        with outside_torch_function_mode():
            return recorder.visit(bound, args, kwargs)

    with (
        patch.object(torch.autograd.Function, "apply", classmethod(apply)) if has_gradients else nullcontext()
    ):
        yield


def record(model: torch.nn.Module, call: Call, mode: Mode) -> Tape:
    call = fresh(call)
    with restoring(model) as before_write, mode.calling(), locating(model, sys._getframe()) as here:
        recorder = _Recorder(model, call, before_write, here)
        before = state_of(model)
        with not_compiling(), EachCall(recorder.visit), _whole_functions(recorder, mode.gradients):
            if is_loaded_program(model):
                flat = torch.utils._pytree.tree_leaves((call.args, call.kwargs))
                output = _LoadedProgram(model, recorder).run(*flat, enable_io_processing=False)
            else:
                output = model(*call.args, **call.kwargs)
        replaced = [tensor for name, tensor in state_of(model).items() if before.get(name) is not tensor]
        results = [*tensors_in(output, "").values(), *replaced]
    recorder.tape.outputs = [recorder.names[each] for each in results if each in recorder.names]
    return recorder.tape


def is_loaded_program(model: torch.nn.Module) -> bool:
    return isinstance(model, torch.fx.GraphModule) and any("val" in node.meta for node in model.graph.nodes)


# One tape for several input shapes: a number that differs between them is traced to a tensor's size.


@dataclass(frozen=True)
class Size:
    """The product of some dimensions of a tensor, times `times`, divided by `over`, plus `plus`."""

    name: str
    dims: tuple[int, ...]
    times: int = 1
    over: int = 1
    plus: int = 0

    def of(self, shape: Sequence[int]) -> int:
        return prod(shape[dim] for dim in self.dims) * self.times // self.over + self.plus

    def code(self, tensor: str) -> str:
        text = " * ".join(f"{tensor}.shape[{dim}]" for dim in self.dims)
        text += f" * {self.times}" * (self.times != 1) + f" // {self.over}" * (self.over != 1)
        return f"({text}{f' + {self.plus}' if self.plus > 0 else f' - {-self.plus}' if self.plus else ''})"


def merge(tapes: Sequence[Tape]) -> list[Step] | None:
    """The first tape's steps, true of all the tapes. None if they take different paths."""
    first = tapes[0]
    if any(
        tape.layouts.keys() != first.layouts.keys() or len(tape.steps) != len(first.steps) for tape in tapes
    ):
        return None
    varying = [name for name in first.layouts if len({tape.layouts[name].shape for tape in tapes}) > 1]
    known, merged = [name for name in varying if name in first.inputs], []
    for steps in zip(*(tape.steps for tape in tapes), strict=True):
        arguments = [nested_leaves((step.args, step.kwargs)) for step in steps]
        if len({step.name for step in steps}) > 1 or len(set(map(len, arguments))) > 1:
            return None
        own = [each.name for each in arguments[0] if isinstance(each, Ref) and each.name in varying]
        common = [_common(values, [*own, *known], tapes) for values in zip(*arguments, strict=True)]
        if any(each is NotImplemented for each in common):
            return None
        args, kwargs = _filled((steps[0].args, steps[0].kwargs), iter(common))
        merged.append(replace(steps[0], args=args, kwargs=kwargs))
        known += [each.name for each in nested_leaves(steps[0].result) if each and each.name in varying]
    return merged


def _filled(structure: Any, values: Iterator[Any]) -> Any:
    return nested_map(lambda _: next(values), structure)


def _common(values: Sequence[Any], tensors: Sequence[str], tapes: Sequence[Tape]) -> Any:
    if len(set(map(repr, values))) == 1:
        return values[0]
    if any(type(value) is not int for value in values):
        return NotImplemented
    fitting = (
        size
        for size in _guesses(values, tensors, tapes)
        if all(
            size.of(tape.layouts[size.name].shape) == value for tape, value in zip(tapes, values, strict=True)
        )
    )
    return next(fitting, NotImplemented)


def _guesses(values: Sequence[int], tensors: Sequence[str], tapes: Sequence[Tape]) -> Iterator[Size]:
    """Simplest first."""
    bases = []
    for name in tensors:
        shapes = [tape.layouts[name].shape for tape in tapes]
        if len(set(map(len, shapes))) == 1:
            dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            bases += [Size(name, chosen) for count in (1, 2) for chosen in combinations(dims, count)]
    yield from bases
    other = next(index for index, value in enumerate(values) if value != values[0])
    for base in bases:
        size, other_size = (base.of(tapes[index].layouts[base.name].shape) for index in (0, other))
        if size != other_size:
            slope = (values[other] - values[0]) // (other_size - size)
            yield replace(base, times=slope, plus=values[0] - slope * size)
        if 0 < values[0] <= size:
            yield replace(base, over=size // values[0])
