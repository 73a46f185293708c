"""Is a difference a fault, or rounding? The yardstick is eager's own error against float64."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstbad.locate.leaves import as_array, dtype_name

EPSILON = {
    "float64": 2.0**-52,
    "float32": 2.0**-23,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float8_e4m3fn": 2.0**-3,
    "float8_e5m2": 2.0**-2,
    "complex64": 2.0**-23,
    "complex128": 2.0**-52,
}
# Healthy backends score 0.7 to 2 times eager's error on whole models. Another order of summation or
# another polynomial for erf can score more, which is allowed while the error stays a tiny part of the values.
LIMIT = 6.0
LIMIT_WHILE_TINY = 40.0
TINY = 1e-4
MASK_FILL = 8192.0


@dataclass(frozen=True)
class Comparison:
    """The worst leaf of one comparison."""

    error: float = 0.0  # largest distance from the float64 result
    rounding: float = 0.0  # the same for eager
    excess: float = 0.0  # the error as a multiple of what rounding can explain
    name: str = "output"
    mismatch: str = ""  # set when the values cannot be compared as numbers

    @property
    def wrong(self) -> bool:
        return self.excess > 1

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name} {self.mismatch}"
        if not self.wrong:
            return f"within rounding (error {self.error:.2g}; eager's own is {self.rounding:.2g})"
        return f"{self.name} is off by {self.error:.2g}; eager's own rounding error is {self.rounding:.2g}"


def compare(actual: Mapping[str, Any], eager: Mapping[str, Any], exact: Mapping[str, Any]) -> Comparison:
    """Judge `actual` against `eager`, given the same leaves in float64."""
    for name in (*eager, *actual):
        if name not in actual or name not in eager:
            return _mismatch(name, "is missing" if name in eager else "is not there in eager")
    each = (compare_leaf(name, actual[name], eager[name], exact[name]) for name in eager)
    return max(each, key=lambda one: (one.excess, one.error), default=Comparison())


def compare_leaf(name: str, actual: Any, eager: Any, exact: Any) -> Comparison:
    dtype = dtype_name(eager)
    got, want = as_array(actual), as_array(eager)
    if got.shape != want.shape:
        return _mismatch(name, f"has shape {got.shape}, not {want.shape}")
    if isinstance(eager, str):
        return Comparison(name=name) if actual == eager else _mismatch(name, f"is {actual!r}, not {eager!r}")
    if dtype_name(actual) != dtype:
        return _mismatch(name, f"has dtype {dtype_name(actual)}, not {dtype}")
    if dtype not in EPSILON:
        return _compare_discrete(name, got, want)

    got, want, truth = _reals(got), _reals(want), _reals(as_array(exact))
    finite = np.isfinite(want)
    if not (finite.all() and np.isfinite(got).all()):
        differs = np.where(finite, ~np.isfinite(got), (got != want) & ~(np.isnan(got) & np.isnan(want)))
        if differs.any():
            first = differs.argmax()
            return _mismatch(name, f"has {got[first]:.3g} where eager has {want[first]:.3g}")
        got, want, truth = got[finite], want[finite], truth[finite]
    parts = (
        _compare_floats(name, got[part], want[part], truth[part], EPSILON[dtype]) for part in _parts(truth)
    )
    return max(parts, key=lambda one: one.excess, default=Comparison(name=name))


def _mismatch(name: str, mismatch: str, error: float = np.inf) -> Comparison:
    return Comparison(error=error, excess=np.inf, name=name, mismatch=mismatch)


def _reals(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1)
    return np.concatenate([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat


def _compare_discrete(name: str, got: np.ndarray, want: np.ndarray) -> Comparison:
    differing = int((got != want).sum())
    if not differing:
        return Comparison(name=name)
    error = float(np.abs(got.astype(float) - want.astype(float)).max())
    return _mismatch(name, f"differs in {differing} of {want.size} elements", error)


def _parts(truth: np.ndarray) -> Iterator[Any]:
    """Mask fills such as -1e9 are judged apart, or their rounding would excuse any error beside them."""
    if not truth.size:
        return
    size = np.abs(truth)
    huge = size >= MASK_FILL
    if huge.any() and not huge.all() and size[huge].min() > 64 * size[~huge].max() > 0:
        yield from (huge, ~huge)
    else:
        yield slice(None)


def _compare_floats(
    name: str, got: np.ndarray, want: np.ndarray, truth: np.ndarray, epsilon: float
) -> Comparison:
    truth = truth.astype(np.float64, copy=False)
    errors, roundings, sizes = _norms(got - truth), _norms(want - truth), _norms(truth)
    excess = 0.0
    for error, rounding, size in zip(errors, roundings, sizes, strict=True):
        noise = max(rounding, size * epsilon / 2) or epsilon  # all zeros have no size to go by
        allowed = max(LIMIT * noise, min(LIMIT_WHILE_TINY * noise, TINY * size))
        excess = max(excess, error / allowed)
    return Comparison(errors[0], roundings[0], excess, name)


def _norms(values: np.ndarray) -> tuple[float, float]:
    """The largest value shows a fault in a few elements, the root mean square a small one in all."""
    largest = float(max(values.max(), -values.min())) + 0.0
    if not 0 < largest < np.inf:
        return largest, largest
    scaled = values / largest
    return largest, largest * float(np.sqrt(np.einsum("i,i->", scaled, scaled) / values.size))
