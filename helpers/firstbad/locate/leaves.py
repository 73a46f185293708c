"""Nested values as flat, named leaves. Works on torch and NumPy values without importing torch."""

import enum
import numbers
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def leaves(value: Any, name: str = "output") -> dict[str, Any]:
    """Every tensor, number and string in `value`, by the expression that reaches it."""
    return dict(_walk(value, name, ()))


def _walk(value: Any, name: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if is_array(value) or isinstance(value, numbers.Number | str):
        yield name, value
    elif id(value) not in parents:
        for suffix, child in _children(value):
            yield from _walk(child, name + suffix, (*parents, id(value)))


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, type | ModuleType | enum.Enum):
        return []
    slots = {key: getattr(value, key, None) for key in getattr(value, "__slots__", ())}
    return [(f".{key}", child) for key, child in getattr(value, "__dict__", slots).items()]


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
