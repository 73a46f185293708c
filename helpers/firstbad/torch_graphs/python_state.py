"""What a model keeps in Python: counters, flags and containers, in its attributes or beside its code."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from firstbad.locate.leaves import children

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
