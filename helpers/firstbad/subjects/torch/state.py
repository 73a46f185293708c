"""What a call can change: a model's buffers and attributes, and its inputs."""

import copy
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from firstbad.judge.leaves import children, parts
from firstbad.torch_compat import registered_in


def tensors_in(value: Any, name: str) -> dict[str, torch.Tensor]:
    return {path: part for path, part in parts(value, name) if isinstance(part, torch.Tensor)}


def fresh[T](value: T, shared: Iterable[Any] = (), stand_in: Callable[[Any], Any] = lambda x: x) -> T:
    """A copy that keeps strides, shared storage and dynamic marks, all of which clone() would lose.

    What is `shared` is not copied: it has its `stand_in` in the copy.
    """
    with_history = [each for each in tensors_in(value, "").values() if not each.is_leaf]
    detached = {id(each): copy.deepcopy(each.detach()) for each in with_history}
    for each in with_history:
        vars(detached[id(each)].requires_grad_()).update(vars(each))
    return copy.deepcopy(value, detached | {id(each): stand_in(each) for each in shared})


def frozen(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Buffers, parameters and plain tensor attributes, by name."""
    state: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules():
        prefix = f"{path}.".replace("_orig_mod.", "").lstrip(".")
        own = {name: x for table in (*registered_in(module), vars(module)) for name, x in table.items()}
        state |= {prefix + name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
    return state


def watch_for_writes(state: dict[str, torch.Tensor]) -> Callable[[dict[str, torch.Tensor]], list[str]]:
    """Returns a function that names the tensors that differ in a later state."""

    def summary(tensor: torch.Tensor) -> torch.Tensor:
        """Parameters are too large to copy. Sums along two axes show values that only changed places."""
        x = tensor.detach()
        is_weight = isinstance(tensor, torch.nn.Parameter) and x.element_size() > 1 and x.ndim > 1
        return torch.cat([x.sum(axis).flatten() for axis in (0, -1)]) if is_weight else x.clone()

    plain = (torch.Tensor, torch.nn.Parameter)
    before = {name: summary(x) for name, x in state.items() if type(x) in plain and x.layout == torch.strided}
    return lambda later: [x for x in before if x in later and not same(before[x], summary(later[x]))]


def watch_plain_inputs(inputs: dict[str, Any]) -> Callable[[], dict[str, Any]]:
    """Returns a function that gives those numbers, strings and NumPy arrays in them that have changed."""

    def now() -> dict[str, Any]:
        found = (each for name, value in inputs.items() for each in parts(value, name))
        return {name: copy.copy(x) for name, x in found if isinstance(x, int | float | str | np.ndarray)}

    before = now()
    return lambda: {name: x for name, x in now().items() if name not in before or not same(before[name], x)}


def watch_output(output: Any) -> Callable[[], bool]:
    """Returns a function that says whether it has been overwritten."""
    before = [
        (x, copy.copy(frozen(x))) for _, x in parts(output, "") if type(x) in (torch.Tensor, np.ndarray)
    ]

    def is_overwritten() -> bool:
        with suppress(
            RuntimeError
        ):  # torch refuses to read what a CUDA graph has reused, so nobody is misled
            return not all(same(now, old) for now, old in before)
        return False

    return is_overwritten


@contextmanager
def restoring(model: torch.nn.Module) -> Iterator[Callable[[Any], None]]:
    """Put the model back as it was. Yields a function to call before any tensor is written to.

    Parameters are too large to copy on the chance that the model writes to them.
    """
    in_python = PythonState(model)
    slots = [(module._parameters, dict(module._parameters)) for module in model.modules()]
    weights = [(each, each.data) for each in model.parameters() if type(each) is torch.nn.Parameter]
    held = list(in_python.attributes.values())
    hooks = [(each, set(each)) for x in model.modules() for each in (x._forward_pre_hooks, x._forward_hooks)]
    saved = {
        id(each): (each, each.detach().clone())
        for each in tensors_in([held, in_python.tensors], "").values()
        if not isinstance(each, torch.nn.Parameter) and not each.is_meta
    }
    parameters = {
        each.untyped_storage().data_ptr(): each
        for each in model.parameters()
        if type(each) is torch.nn.Parameter
    }

    def before_write(tensor: Any) -> None:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        parameter = parameters.get(tensor.untyped_storage().data_ptr()) if is_dense else None
        if parameter is not None and id(parameter) not in saved:
            saved[id(parameter)] = parameter, parameter.detach().clone()

    try:
        yield before_write
    finally:
        in_python.restore()
        # transformers adds hooks in its first call, and would add them again once its flag is put back.
        for table, keys in hooks:
            for key in table.keys() - keys:
                del table[key]
        for slot, known in slots:
            slot.update(known)
        for parameter, data in weights:
            if (parameter.dtype, parameter.device) != (data.dtype, data.device):
                parameter.data = data  # a build has cast or moved the model
        for tensor, before in saved.values():
            if tensor.shape != before.shape:
                tensor.data = before
            elif not same(tensor, before):
                tensor.data.copy_(before)


def private_copy(model: torch.nn.Module) -> torch.nn.Module:
    """For a build to change. It shares only the attributes that cannot be copied, such as a lock."""
    twins: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    for module in model.modules():
        for name, value in vars(module).items():
            with suppress(Exception):
                value = copy.deepcopy(value, twins)
            vars(twins[id(module)])[name] = value
    return twins[id(model)]


def same(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and (a == b or a != a)
    if a.shape != b.shape or a.dtype != b.dtype or a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta
    a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


# What a model keeps in Python: counters, flags and containers, in its attributes or beside its code.

NOT_STATE = set(vars(torch.nn.Module())) - {"_buffers"}
CONTAINERS = list | dict | set | deque


class PythonState:
    """A record of it at one moment. It holds the objects themselves, and copies no tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.attributes = {module: _attributes(module) for module in model.modules()}
        self._random = random.getstate()
        forwards = {inspect.getattr_static(type(module), "forward") for module in self.attributes}
        functions = [getattr(each, "written_as", each) for each in forwards if inspect.isfunction(each)]
        own = [x for x in functions if inspect.isfunction(x) and "-packages" not in x.__code__.co_filename]
        self._cells = [each for function in own for each in _cells(function)]
        self._globals = [
            (each.__globals__, name, each.__globals__[name])
            for each in own
            for name in each.__code__.co_names
            if name in each.__globals__
        ]
        held = [value for attributes in self.attributes.values() for value in attributes.values()]
        # An operation or a kernel that it calls has caches of its own, which are not the model's state.
        held += [value for *_, value in (*self._cells, *self._globals) if not callable(value)]
        held += [getattr(each, "__self__", each) for each in functions]  # a model that is any other object
        self._containers = [(each, _contents(each)) for each in _containers_in(held)]
        self._registered = {id(module._buffers) for module in self.attributes}
        inside = [x for each, old in self._containers if id(each) not in self._registered for x in old]
        beside = [value for *_, value in (*self._cells, *self._globals)]
        self._arrays = [
            (x, x.copy()) for x in (*held, *inside) if type(x) is np.ndarray and x.flags.writeable
        ]
        # Those that are no module's own attribute, so that an export or a report has no name for them.
        self.tensors = [x for x in (*inside, *beside) if isinstance(x, torch.Tensor)]

    def has_changed(self) -> bool:
        """A module's own tensors do not count: they are compared one by one."""
        pairs = [(_shape_of(_attributes(module)), _shape_of(old)) for module, old in self.attributes.items()]
        pairs += [([random.getstate() == self._random], [True])]
        pairs += [([cell.cell_contents], [old]) for cell, old in self._cells]
        pairs += [([names.get(name)], [old]) for names, name, old in self._globals]
        pairs += [
            (_contents(container), old)
            for container, old in self._containers
            if id(container) not in self._registered
        ]
        is_same = all(len(now) == len(old) and all(map(_is_alike, now, old)) for now, old in pairs)
        return not is_same or any(now.tobytes() != old.tobytes() for now, old in self._arrays)

    def restore(self) -> None:
        random.setstate(self._random)
        for module, known in self.attributes.items():
            for name in _attributes(module).keys() - known.keys():
                del vars(module)[name]
            vars(module).update(known)
        for cell, value in self._cells:
            cell.cell_contents = value
        for names, name, value in self._globals:
            names[name] = value
        for container, contents in self._containers:
            _refill(container, contents)
        for array, old in self._arrays:
            np.copyto(array, old)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in NOT_STATE}


def _cells(function: Any) -> Iterator[tuple[CellType, Any]]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell, cell.cell_contents


def _containers_in(values: list[Any]) -> Iterator[Any]:
    """Those at any depth, with the dict of each object's attributes."""
    pending, seen = list(values), {}
    while pending:
        if id(value := pending.pop()) in seen or not _is_the_models_own(value):
            continue
        seen[id(value)] = value
        pending += (inner := [child for _, child in children(value)])
        if isinstance(value, CONTAINERS):
            yield value
        elif inner and hasattr(value, "__dict__"):
            yield vars(value)


def _is_the_models_own(value: Any) -> bool:
    """A logger, a queue or a thread belongs to the whole process, and must not be put back."""
    if isinstance(value, CONTAINERS | tuple | SimpleNamespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    return (
        package not in sys.stdlib_module_names
        and package != "torch"
        and not isinstance(value, torch.nn.Module)
    )


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _shape_of(attributes: dict[str, Any]) -> list[Any]:
    """The contents, with every tensor alike."""
    return [torch.Tensor if isinstance(x, torch.Tensor) else x for x in _contents(attributes)]


def _is_alike(now: Any, old: Any) -> bool:
    return now is old or (type(now) is type(old) and isinstance(now, int | float | str) and now == old)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
