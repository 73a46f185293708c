"""Checks for any model, one for each kind of bug that the investigations teach."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.errors import SetupError
from firstbad.judge.outcomes import Failure, shorten, user_line
from firstbad.models.load import as_calls, as_module
from firstbad.records import Culprit, Outcome
from firstbad.subjects.torch.hooks import EachCall, EachOperation, Here, Place, locating
from firstbad.subjects.torch.state import NOT_STATE, fresh, restoring, tensors_in
from firstbad.subjects.torch.tape import function_name, nested_leaves
from firstbad.torch_compat import named_arguments, not_compiling
from firstbad.torch_settings import own_random_state

if TYPE_CHECKING:
    import pandas as pd


Visit = Callable[[Any, tuple[Any, ...], dict[str, Any], Here], Any]  # runs an operation, and gives its result


def visit_operations(visit: Visit, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
    module = as_module(model)
    with (
        restoring(module) as before_write,
        own_random_state(),
        torch.no_grad(),
        not_compiling(),
        locating(module, sys._getframe()) as here,
    ):
        for call in map(fresh, as_calls(args, kwargs)):
            with EachOperation(lambda op, args, kwargs: visit(op, args, kwargs, here), before_write):
                module(*call.args, **call.kwargs)


# What a check found.


@dataclass(frozen=True, repr=False)
class Check:
    outcome: Outcome
    summary: str
    culprits: list[Culprit]

    @property
    def table(self) -> "pd.DataFrame":
        from firstbad.report.style import Table

        rows = [(x.module, ", ".join(x.ops), x.detail, x.source, x.code) for x in self.culprits]
        return Table(rows, columns=["module", "operation", "finding", "source", "code"])

    def __repr__(self) -> str:
        lines = [f"  {x.module or 'model'}, at {x.source}: {x.detail}" for x in self.culprits]
        return "\n".join([f"{self.outcome}: {self.summary}", *lines])

    def _repr_html_(self) -> str:
        from firstbad.report.pages import render

        return render("check.html", check=self)


def culprit_at(place: Place, ops: Iterable[str], detail: str, outcome: Outcome = "wrong") -> Culprit:
    source = shorten(place.source) if place.source else None
    return Culprit(place.module, list(ops), source, place.code, outcome, detail)


# The first index that is out of range, caught before its operation runs. A GPU checks indices inside the
# kernel and reports late, so its traceback names whichever line came next.

ALONG_A_DIMENSION = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|fill|reduce)")
BY_A_LIST = re.compile(r"(unsafe_)?index(_put(_impl)?)?")
Bound = tuple[torch.Tensor, int, bool, str]  # indices, the size, may they be negative, and what they index


class IndexOutOfRange(IndexError):
    def __init__(self, culprit: Culprit) -> None:
        at = f", at {culprit.source}" if culprit.source else ""
        super().__init__(f"{culprit.detail}, in {culprit.ops[0]} of {culprit.module or 'the model'}{at}")
        self.culprit = culprit


def check_index_bounds(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Check:
    """Run the model in eager, up to its first index that is out of range."""
    try:
        visit_operations(run_in_bounds, model, args, kwargs)
    except IndexOutOfRange as error:
        return Check("crash", f"The {error}.", [error.culprit])
    return Check("clean", "Every index is in range.", [])


@contextmanager
def index_bounds(model: torch.nn.Module | None = None) -> Iterator[None]:
    """Around your own eager code: raise IndexOutOfRange on the spot. With `model`, it names the module."""
    with (
        locating(model) as here,
        EachOperation(lambda op, args, kwargs: run_in_bounds(op, args, kwargs, here)),
    ):
        yield


def run_in_bounds(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], here: Here) -> Any:
    for indices, size, wraps, what in _bounds(op, named_arguments(op, args, kwargs)):
        if indices.is_meta or indices.is_floating_point():
            continue
        outside = (indices.long() >= size) | (indices.long() < (-size if wraps else 0))
        if outside.any():
            detail = f"index {indices[outside][0].item()} is out of range for {what}, which has size {size}"
            raise IndexOutOfRange(culprit_at(here(), [str(op.overloadpacket)], detail, "crash"))
    return op(*args, **kwargs)


def _bounds(op: Any, given: dict[str, Any]) -> Iterator[Bound]:
    name = op.overloadpacket.__name__.strip("_") if op.namespace == "aten" else ""
    if ALONG_A_DIMENSION.fullmatch(name):
        sizes, dim = given["self"].shape or (1,), given["dim"]
        if -len(sizes) <= dim < len(sizes):
            yield given["index"], sizes[dim], name == "index_fill", f"dimension {dim}"
    elif BY_A_LIST.fullmatch(name):
        dim = 0
        for indices in given["indices"]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and dim < given["self"].ndim:
                yield indices, given["self"].shape[dim], True, f"dimension {dim}"
            dim += indices.ndim if is_mask else 1
    elif re.fullmatch("embedding(_bag(_forward_only)?)?", name):
        yield given["indices"], len(given["weight"]), False, "the embedding table"
    elif name in ("take", "put"):
        yield given["index"], given["self"].numel(), True, "the flattened tensor"
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        targets, scores = given["target"], given["self"]
        yield targets[targets != given["ignore_index"]], scores.shape[scores.ndim > 1], False, "the classes"


# Tensors that hold no data: those left on the meta device, wherever a model keeps them.

COPIES = {"__deepcopy__", "clone", "detach", "to", "data", "contiguous"}
_ORIGINS = WeakIdKeyDictionary()  # a meta storage → the call and the line that made it


def is_empty(value: Any) -> bool:
    """A tracer's fake tensors have no data either, but that is their job."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_meta and value.layout == torch.strided
    )


def _note_origins(here: Here, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return result
    for tensor in filter(is_empty, nested_leaves(result)):
        name = function_name(function)
        is_copy = name in COPIES and is_empty(args[0])
        origin = _ORIGINS.get(args[0].untyped_storage()) if is_copy else (f"aten.{name}", here())
        _ORIGINS.setdefault(tensor.untyped_storage(), origin)
    return result


@contextmanager
def watch_meta_tensors() -> Iterator[None]:
    """Around code that builds, moves or exports a model: note the line at which each meta tensor is made."""
    with locating(None) as here, EachCall(partial(_note_origins, here)):
        yield


def check_meta_tensors(model: Any) -> Check:
    """Look through the parameters, buffers, plain attributes and graph constants of a module or a program."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, torch.nn.Module):
        raise SetupError(f"A {type(model).__name__} has no tensors to check. Give a module or a program.")
    culprits = [culprit for _, culprit in empty_tensors(model)]
    if not culprits:
        return Check("clean", "No tensor is on the meta device.", [])
    count = "1 tensor is" if len(culprits) == 1 else f"{len(culprits)} tensors are"
    return Check("wrong", f"{count} on the meta device, with no data.", culprits)


def empty_tensors(model: torch.nn.Module) -> Iterator[tuple[torch.Tensor, Culprit]]:
    model = getattr(model, "_orig_mod", model)
    readers = {
        f"{path}.{node.target}".lstrip("."): next(iter(node.users), node)
        for path, module in model.named_modules()
        if isinstance(getattr(module, "graph", None), torch.fx.Graph)
        for node in module.graph.nodes
        if node.op == "get_attr"
    }
    for path, module in model.named_modules():
        plain = {
            name: x for name, x in vars(module).items() if name not in {*NOT_STATE, "_buffers", "_graph"}
        }
        kinds = {"parameter": module._parameters, "buffer": module._buffers, "plain attribute": plain}
        for kind, held in kinds.items():
            for name, tensor in (x for key, value in held.items() for x in tensors_in(value, key).items()):
                if is_empty(tensor) and not _is_in_a_module(name):
                    full_name = f"{path}.{name}".lstrip(".")
                    reader = readers.get(full_name)
                    what = "graph constant" if reader and held is plain else kind
                    ops, place, how = _origin(tensor, module, name, reader)
                    detail = f"the {what} {full_name} has no data{how}"
                    yield tensor, replace(culprit_at(place, ops, detail), module=path)


def _is_in_a_module(name: str) -> bool:
    """A plain reference to a module leads to tensors that are listed under that module's own name."""
    return bool(re.search(r"\._(parameters|buffers|modules)\[|_owning_module", name))


def _origin(
    tensor: torch.Tensor, owner: torch.nn.Module, name: str, reader: torch.fx.Node | None
) -> tuple[list[str], Place, str]:
    """The line that made it if that was watched, and otherwise the best clue."""
    if origin := _ORIGINS.get(tensor.untyped_storage()):
        return [origin[0]], origin[1], "; this line made it"
    if reader and (line := user_line(reader.meta.get("stack_trace") or ""))[0]:
        return [], Place((), *line), "; this line reads it"
    if place := _last_assignment(owner, re.split(r"[.\[]", name)[0]):
        return [], place, "; this line assigns it"
    return [], Place((), None, ""), ""


def _last_assignment(owner: torch.nn.Module, name: str) -> Place | None:
    pattern = re.compile(rf"self\.{re.escape(name)}\s*(:[^=]+)?=[^=]|register_\w+\(\s*.{re.escape(name)}\W")
    methods = [each for kind in reversed(type(owner).__mro__) for each in vars(kind).values()]
    found = None
    for method in map(inspect.unwrap, filter(inspect.isfunction, methods)):
        if name in (*method.__code__.co_names, *method.__code__.co_consts):
            try:
                lines, first = inspect.getsourcelines(method)
            except OSError:
                continue
            for number, line in enumerate(lines, first):
                if pattern.search(line):
                    found = Place((), f"{method.__code__.co_filename}:{number}", line.strip())
    return found


# Does each operation's fake kernel promise what its real kernel gives? Tracers never run the real kernels.
# They plan memory and choose code from what the fake ones say.

# With these, torch's own kernels decline to promise anything.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def check_fake_kernels(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Check:
    """Run the model in eager, and hold each operation's real outputs against its fake ones."""
    known: dict[str, list[str]] = {}
    culprits: dict[tuple[Any, ...], Culprit] = {}

    def visit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], here: Here) -> Any:
        key = repr((op, tree_map(_describe, (args, kwargs))))
        promised = None if key in known else _promise(op, args, kwargs)  # first: the real one may write
        result = op(*args, **kwargs)
        if key not in known:
            known[key] = list(_differences(op, promised, tree_leaves(result)))
        if known[key]:
            found = culprit_at(here(), [str(op.overloadpacket)], "; ".join(known[key]))
            culprits.setdefault((op, found.module, found.source), found)
        return result

    visit_operations(visit, model, args, kwargs)
    if not culprits:
        return Check(
            "clean", f"The fake kernels agree with the real ones in {len(known)} distinct calls.", []
        )
    ops = ", ".join(dict.fromkeys(each.ops[0] for each in culprits.values()))
    return Check("wrong", f"The fake kernel disagrees with the real one in {ops}.", list(culprits.values()))


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    facts = {"device": str(value.device), "dtype": str(value.dtype)}
    if value.is_nested or value.layout != torch.strided:
        return facts
    return facts | {"shape": tuple(value.shape), "strides": value.stride()}


def _promise(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | Failure | None:
    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_fallback_kernels=False)
    try:
        with _quiet():
            args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            with mode:
                return tree_leaves(op(*args, **kwargs))
    except Exception as error:
        declines = isinstance(error, (*NEEDS_VALUES, fake_tensor.UnsupportedOperatorException))
        return None if declines and op.namespace == "aten" else Failure.of(error)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _differences(op: Any, promised: list[Any] | Failure | None, real: list[Any]) -> Iterator[str]:
    if isinstance(promised, Failure):
        yield f"the fake kernel fails, with {promised}"
    elif promised is not None and len(promised) != len(real):
        yield f"the fake kernel has {len(promised)} outputs, and the real one {len(real)}"
    elif promised is not None:
        for at, (fake, given) in enumerate(zip(promised, real, strict=True)):
            for fact, says, truth in _disagreements(_describe(fake), _describe(given)):
                yield f"{fact} of output {at}: fake {says}, real {truth}"


def _disagreements(fake: Any, real: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(fake, dict) != isinstance(real, dict):
        yield "kind", *("a tensor" if isinstance(each, dict) else each for each in (fake, real))
    elif isinstance(fake, dict):
        yield from (
            (fact, fake[fact], real[fact]) for fact in ("device", "dtype") if fake[fact] != real[fact]
        )
        if "shape" not in fake or "shape" not in real:
            return
        if len(fake["shape"]) != len(real["shape"]) or _differ(fake["shape"], real["shape"]).count(True):
            yield "shape", fake["shape"], real["shape"]
        elif 0 not in real["shape"]:
            differs = zip(_differ(fake["strides"], real["strides"]), real["shape"], strict=True)
            if any(differ and size > 1 for differ, size in differs):  # no step is taken along a size of 1
                yield "strides", fake["strides"], real["strides"]


def _differ(fake: tuple[Any, ...], real: tuple[int, ...]) -> list[bool]:
    """A size that depends on the data is a symbol, and fits any number."""
    return [isinstance(a, int) and a != b for a, b in zip(fake, real, strict=True)]
