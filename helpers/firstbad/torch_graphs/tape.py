"""Record the torch calls that a model makes in eager.

The tape is independent of every tracer under test, so it exists for models that export rejects, and it runs
through graph breaks. It holds the calls as the user wrote them, which lets a repro read like their code.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.locate.shareable import literals_in
from firstbad.locate.sources import user_line
from firstbad.torch_compat import not_compiling
from firstbad.torch_graphs.places import Place, locating
from firstbad.torch_graphs.problem import Call
from firstbad.torch_graphs.shadow import written_by
from firstbad.torch_graphs.state import fresh, restoring, state_of, tensors_in

# These hand a tensor's value to Python, where a tracer cannot follow.
READS_VALUE = {
    "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose",
}  # fmt: skip


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    storage: str  # the first value that lived in this memory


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

    @property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def has_effect(self) -> bool:
        return bool(self.writes) or self.name in READS_VALUE


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    layouts: dict[str, Layout] = field(default_factory=dict)
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    held: dict[str, torch.Tensor] = field(default_factory=dict)  # parameters, buffers and constants
    outputs: list[str] = field(default_factory=list)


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


class _Primitives(TorchDispatchMode):
    """Notes what one torch call comes down to."""

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Any], None]) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self.written: list[torch.Tensor] = []
        self._before_write = before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload):
            self.ops.append(op)
            for tensor in written_by(op, args, kwargs or {}):
                self._before_write(tensor)
                self.written.append(tensor)
        return op(*args, **(kwargs or {}))


class _Recorder(TorchFunctionMode):
    def __init__(
        self,
        model: torch.nn.Module,
        call: Call,
        before_write: Callable[[Any], None],
        here: Callable[[], Place],
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self._here = here
        self.place: Place | None = None  # set from the metadata of a loaded program
        self.names, self._storages = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._before_write = before_write
        self._state_names = {id(tensor): name for name, tensor in reversed(state_of(model).items())}
        for path, tensor in call.tensors().items():
            if tensor not in self.names:
                keyword = re.fullmatch(r"kwargs\['(\w+)'\]", path)
                self.tape.inputs[self._name(tensor, keyword[1] if keyword else "x").name] = fresh(tensor)

    def _name(self, tensor: torch.Tensor, hint: str) -> Ref:
        name = f"{hint}#{len(self.tape.layouts)}"
        dense = tensor.layout == torch.strided and not tensor.is_nested
        storage = self._storages.setdefault(tensor.untyped_storage(), name) if dense else name
        shape, stride = (tuple(tensor.shape), tensor.stride()) if dense else ((), ())
        self.tape.layouts[name] = Layout(shape, stride, tensor.dtype, storage)
        self.names[tensor] = name
        return Ref(name)

    def _refer(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self.names:
            known = self._state_names.get(id(value))
            hint = known.rpartition(".")[2] if known else "constant"
            self.tape.held[self._name(value, hint).name] = value if known else fresh(value)
        return Ref(self.names[value])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(function)
        referred = nested_map(self._refer, (args, kwargs))
        with _Primitives(self._before_write) as primitives:
            result = function(*args, **kwargs)
        storages = (self._storages.get(each.untyped_storage()) for each in primitives.written)
        writes = tuple(dict.fromkeys(filter(None, storages)))
        makes_tensors = any(isinstance(each, torch.Tensor) for each in nested_leaves(result))
        changes_nothing = args and result is args[0] and not primitives.ops and name != "contiguous"
        if (makes_tensors or writes or name in READS_VALUE) and not changes_nothing:
            made = nested_map(lambda x: self._name(x, name) if isinstance(x, torch.Tensor) else None, result)
            step = Step(
                function,
                referred[0],
                referred[1],
                result=made if makes_tensors else None,
                writes=writes,
                lowered=tuple(dict.fromkeys(str(op.overloadpacket) for op in primitives.ops)),
                is_view=all(op.is_view for op in primitives.ops) and name not in READS_VALUE,
                autocast=autocast_now(),
                place=self.place or self._here(),
                literals=self._literals(nested_leaves(referred)),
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


def autocast_now() -> tuple[str, torch.dtype] | None:
    device = next((each for each in ("cuda", "cpu") if torch.is_autocast_enabled(each)), None)
    return (device, torch.get_autocast_dtype(device)) if device else None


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


def record(model: torch.nn.Module, call: Call) -> Tape:
    call = fresh(call)
    with restoring(model) as before_write, torch.no_grad(), locating(model, sys._getframe()) as here:
        recorder = _Recorder(model, call, before_write, here)
        before = state_of(model)
        with not_compiling(), recorder:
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
