"""Tensors that hold no data: those left on the meta device, wherever a model keeps them."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.checks.result import Check, culprit_at
from firstbad.checks.running import Here
from firstbad.errors import SetupError
from firstbad.locate.sources import user_line
from firstbad.records import Culprit
from firstbad.torch_graphs.places import Place, locating
from firstbad.torch_graphs.python_state import NOT_STATE
from firstbad.torch_graphs.state import tensors_in
from firstbad.torch_graphs.tape import function_name, nested_leaves

COPIES = {"__deepcopy__", "clone", "detach", "to", "data", "contiguous"}
_ORIGINS = WeakIdKeyDictionary()  # a meta storage → the call and the line that made it


def is_empty(value: Any) -> bool:
    """A tracer's fake tensors have no data either, but that is their job."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_meta and value.layout == torch.strided
    )


class _Origins(TorchFunctionMode):
    def __init__(self, here: Here) -> None:
        super().__init__()
        self._here = here

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        for tensor in filter(is_empty, nested_leaves(result)):
            name = function_name(function)
            is_copy = name in COPIES and is_empty(args[0])
            origin = _ORIGINS.get(args[0].untyped_storage()) if is_copy else (f"aten.{name}", self._here())
            _ORIGINS.setdefault(tensor.untyped_storage(), origin)
        return result


@contextmanager
def watch_meta_tensors() -> Iterator[None]:
    """Around code that builds, moves or exports a model: note the line at which each meta tensor is made."""
    with locating(None) as here, _Origins(here):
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
