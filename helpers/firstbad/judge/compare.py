"""Is a difference a fault, or rounding? The yardstick is eager's own error against float64."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from firstbad.judge.leaves import Gradient, as_array, dtype_name, is_array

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
    mismatch: str = ""  # set when the values cannot be compared as numbers. It quotes none of them
    kind: str = "value"  # or shape, or dtype
    tolerance: float = 0.0  # the largest distance that rounding explains
    close_call: "Comparison | None" = None  # what it would be, had a near tie not been let fall the other way
    size: float = 0.0  # of the largest value
    place: str = ""  # an index, if the figures are those of one element or slice
    lost: bool = False  # it differs from eager where rounding has left no digits to judge by
    sensitivity: float = 0.0  # a fault of this share of the values, in all of a leaf, would have been seen
    as_tf32: bool = False  # it passes only as a backend that uses TF32
    gradients: Mapping[str, float] = field(default_factory=dict)  # the excess of each, by its leaf
    forward: float = 0.0  # the largest excess of the other leaves

    @property
    def wrong(self) -> bool:
        return self.excess > 1

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name} {self.mismatch}"
        if self.close_call:
            return "within rounding, which tips a near tie (an argmax, a threshold or the like)"
        if self.lost:
            noise = f"eager's own rounding error is {self.rounding:.2g}"
            return f"{self.name} differs from eager by {self.figures}, and few digits are left: {noise}"
        if self.wrong:
            return f"{self.name} is off by {self.figures}; eager's own rounding error is {self.rounding:.2g}"
        if self.as_tf32:
            return f"within the rounding of TF32 (error {self.figures})"
        return f"within rounding (error {self.figures}; eager's own is {self.rounding:.2g})"

    @property
    def figures(self) -> str:
        place = f" at [{self.place}]" if self.place else ""
        return f"{self.error:.2g}{place}" + (f" on values of up to {self.size:.2g}" if self.size else "")


def rough(figure: Any) -> float:
    """Figures get shared, and the error of a value that was zeroed is that very value."""
    return float(f"{float(figure):.3g}")


def compare(actual: Mapping[str, Any], eager: Mapping[str, Any], exact: Mapping[str, Any]) -> Comparison:
    """Judge `actual` against `eager`, given the same leaves in float64."""
    found = unmatched(actual, eager)
    return worst(found or [compare_leaf(name, actual[name], eager[name], exact[name]) for name in eager])


def unmatched(actual: Mapping[str, Any], eager: Mapping[str, Any]) -> list[Comparison]:
    missing = [_mismatch(name, "is missing") for name in eager if name not in actual]
    return missing + [_mismatch(name, "is not there in eager") for name in actual if name not in eager]


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    every = list(comparisons) or [Comparison()]
    found = max(every, key=_rank)
    gradients: dict[str, float] = {one.name: one.excess for one in every if isinstance(one.name, Gradient)}
    forward = max((one.excess for one in every if one.name not in gradients), default=0.0)
    sensitivity = max(one.sensitivity for one in every)
    return replace(found, sensitivity=sensitivity, gradients=gradients, forward=forward)


def _rank(one: Comparison) -> tuple[Any, ...]:
    """A wrong output comes before a wrong gradient, which it would cause."""
    is_forward = not isinstance(one.name, Gradient)
    return one.wrong, one.wrong and is_forward, bool(one.close_call), one.as_tf32, one.excess


def compare_leaf(
    name: str, actual: Any, eager: Any, exact: Any, held_as: str = "", limit: float = LIMIT
) -> Comparison:
    """`held_as` is the dtype that the values were computed in, if that is not their own."""
    if isinstance(eager, str) or isinstance(actual, str):
        same = type(actual) is type(eager) and actual == eager
        return Comparison(name=name) if same else _mismatch(name, "is not what eager gives")
    got, want = as_array(actual), as_array(eager)
    if got.shape != want.shape:
        return _mismatch(name, f"has shape {got.shape}, not {want.shape}", kind="shape")
    if is_array(eager) and dtype_name(actual) != dtype_name(eager):
        return _mismatch(name, f"has dtype {dtype_name(actual)}, not {dtype_name(eager)}", kind="dtype")
    dtype = held_as or held_dtype(eager)
    if dtype not in EPSILON:
        return _compare_discrete(name, got, want)

    got, want, truth = _reals(got), _reals(want), _reals(as_array(exact))
    finite = np.isfinite(want)
    if not (finite.all() and np.isfinite(got).all()):
        differs = np.where(finite, ~np.isfinite(got), (got != want) & ~(np.isnan(got) & np.isnan(want)))
        if differs.any():
            first = differs.argmax()
            return _mismatch(name, f"has {_sort_of(got[first])} where eager has {_sort_of(want[first])}")
        got, want, truth = got[finite], want[finite], truth[finite]
    parts = [
        _compare_floats(name, got[at], want[at], truth[at], EPSILON[dtype], limit) for at in _parts(truth)
    ]
    # Mask fills come last, and speak for the leaf only when they are wrong.
    return worst(parts) if not parts or worst(parts).wrong else parts[0]


def held_dtype(leaf: Any) -> str:
    return "float32" if type(leaf) is float else dtype_name(leaf)  # a plain number is likely from .item()


def _sort_of(number: float) -> str:
    return "a finite value" if np.isfinite(number) else str(number)


def _mismatch(name: str, mismatch: str, error: float = np.inf, kind: str = "value") -> Comparison:
    return Comparison(error=error, excess=np.inf, name=name, mismatch=mismatch, kind=kind)


def _reals(array: np.ndarray) -> np.ndarray:
    flat = array.reshape(-1)
    return np.concatenate([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat


def _compare_discrete(name: str, got: np.ndarray, want: np.ndarray) -> Comparison:
    differing = int((got != want).sum())
    if not differing:
        return Comparison(name=name)
    error = rough(abs(got.astype(float) - want.astype(float)).max()) if want.dtype.kind in "biu" else np.inf
    return _mismatch(name, f"differs in {differing} of {want.size} elements", error)


def _parts(truth: np.ndarray) -> Iterator[Any]:
    """Mask fills such as -1e9 are judged apart, or their rounding would excuse any error beside them."""
    if not truth.size:
        return
    size = np.abs(truth)
    huge = size >= MASK_FILL
    if huge.any() and not huge.all() and size[huge].min() > 64 * size[~huge].max() > 0:
        yield from (~huge, huge)
    else:
        yield slice(None)


def _compare_floats(
    name: str, got: np.ndarray, want: np.ndarray, truth: np.ndarray, epsilon: float, limit: float
) -> Comparison:
    truth = truth.astype(np.float64, copy=False)
    errors, roundings, sizes = norms(got - truth), norms(want - truth), norms(truth)
    allowed = []
    for rounding, size in zip(roundings, sizes, strict=True):
        noise = max(rounding, size * epsilon / 2) or epsilon  # all zeros have no size to go by
        allowed.append(max(limit * noise, min(LIMIT_WHILE_TINY * noise, TINY * size)))
    excess = max(error / most for error, most in zip(errors, allowed, strict=True))
    return Comparison(
        rough(errors[0]),
        rough(roundings[0]),
        excess,
        name,
        tolerance=allowed[0],
        size=rough(sizes[0]),
        sensitivity=allowed[1] / sizes[1] if sizes[1] else 0.0,
    )


def norms(values: np.ndarray) -> tuple[float, float]:
    """The largest value shows a fault in a few elements, the root mean square a small one in all."""
    largest = float(max(values.max(), -values.min())) + 0.0
    if not 0 < largest < np.inf:
        return largest, largest
    scaled = values / largest
    return largest, largest * float(np.sqrt(np.einsum("i,i->", scaled, scaled) / values.size))
