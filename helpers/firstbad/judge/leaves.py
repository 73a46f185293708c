"""Nested values as flat, named leaves. Works on torch and NumPy values without importing torch."""

import contextlib
import enum
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

BYTES = bytes | bytearray | memoryview
MOST_YIELDED = 10_000  # a generator may never end


class SideEffect(str):
    """The name of a leaf that a call leaves behind. A plain string names an output."""


class State(SideEffect):
    """In the model."""


class Input(SideEffect):
    """In the call's own inputs."""


class Gradient(str):
    """The name of a leaf that the backward pass gives."""


class Symbol(str):
    """A value that is no array, number or string, as text that is equal when the values are."""

    def __repr__(self) -> str:
        return str(self)


class Nothing(Symbol):
    """None, or an empty container."""


class Opaque(Symbol):
    """A value that cannot be read. Only its class is compared, and the user is told so."""


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and (hasattr(type(value), "shape") or hasattr(value, "shape"))


def leaves(value: Any, name: str = "output") -> dict[str, Any]:
    """Each part of `value` as an array, a number or a string, by the expression that reaches it."""
    if value is None:
        return {}
    return {path: leaf for at, part in parts(value, name) for path, leaf in _comparable(part, at).items()}


def parts(value: Any, name: str, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The innermost objects in `value`, as they are."""
    if id(value) in parents:
        return
    if not (inner := children(value)):
        yield name, value
    for suffix, child in inner:
        yield from parts(child, name + suffix, (*parents, id(value)))


def children(value: Any) -> list[tuple[str, Any]]:
    """What a container or an object holds, each with the code that reaches it from there."""
    whole = numbers.Number | str | BYTES | range | type | ModuleType | enum.Enum
    if isinstance(value, whole) or is_array(value) or hasattr(type(value), "__array__"):
        return []
    if isinstance(value, Mapping):
        items = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = [(f".{key}", child) for key, child in zip(value._fields, value, strict=True)]
    elif isinstance(value, Sequence | Set | ValuesView):
        ordered = sorted(value, key=repr) if isinstance(value, Set) else value
        items = [(f"[{index}]", child) for index, child in enumerate(ordered)]
    else:
        return _attributes(value)
    if not isinstance(value, dict | list | tuple):
        return items
    # A subclass may hold more than its items. transformers' outputs repeat theirs as attributes.
    repeated = {f".{key}" for key in value} if isinstance(value, dict) else ()
    return items + [(key, child) for key, child in _attributes(value) if key not in repeated]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # never set
                    found[key] = slot.__get__(value)
    # A rebuilt object may leave to its class what the original set to None.
    return [(f".{key}", child) for key, child in found.items() if child is not None]


def _comparable(value: Any, name: str) -> dict[str, Any]:
    if is_array(value):
        return _plain_arrays(value, name)
    if isinstance(value, numbers.Number | str):
        return {name: value}
    if isinstance(value, BYTES):
        return {name: np.frombuffer(bytes(value), np.uint8)}
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return {name: np.array(value)}
    if isinstance(value, Iterator) and type(value).__module__ == "builtins":
        return leaves(list(islice(value, MOST_YIELDED)), name)
    if value is None:
        return {name: Nothing("None")}
    if isinstance(value, Mapping | Sequence | Set | ValuesView) and not value:
        return {name: Nothing("empty")}
    if re.search(r" at 0x[\da-f]+", text := repr(value)):  # its address says nothing of what it holds
        return {name: Opaque(f"a {type(value).__name__}")}
    return {name: Symbol(text)}


def _plain_arrays(value: Any, name: str) -> dict[str, Any]:
    """The kinds of tensor that NumPy cannot hold, as those that it can."""
    if getattr(value, "is_nested", False):
        return leaves(value.unbind(), name)
    if getattr(value, "is_quantized", False):
        return {name: value.dequantize(), f"{name}.dtype": Symbol(value.dtype)}
    if getattr(value, "is_meta", False):
        return {name: Opaque(f"a meta tensor of shape {tuple(value.shape)} and dtype {dtype_name(value)}")}
    if hasattr(value, "__tensor_flatten__"):  # a subclass that wraps other tensors
        return leaves({key: getattr(value, key) for key in value.__tensor_flatten__()[0]}, name)
    return {name: value}


def dtype_name(value: Any) -> str:
    return str(value.dtype if is_array(value) else np.asarray(value).dtype).removeprefix("torch.")


def as_array(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array
    if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16 or float8
        value = value.float()
    return value.to_dense().numpy(force=True)


def as_numpy(value: Any) -> np.ndarray:
    """With its own dtype, in the byte order of this machine."""
    array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
