"""Judge each element, row and channel by its own noise, so that a large one cannot excuse a small one.

Eager's error is one sample of an element's noise, and is often small by luck. So the reference runs again
with every operand shaken, many times harder than rounding does. An element may stray as far as it does there.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from firstbad.judge.compare import EPSILON, Comparison, norms, rough
from firstbad.judge.leaves import Gradient, as_array

# How far an operand is shaken, as a share of its size. In half precision that is 16 times its rounding.
# The wide dtypes have digits to spare, so they get room for any order of summation.
SHAKE = {"float64": 2.0**-30, "float32": 2.0**-15, "float16": 2.0**-8, "bfloat16": 2.0**-5}
SHAKE |= {"complex128": SHAKE["float64"], "complex64": SHAKE["float32"]}
SHAKE |= {name: 4 * epsilon for name, epsilon in EPSILON.items() if name not in SHAKE}
# Sigmoid, tanh and their kind are computed to an absolute accuracy, however small their result is.
SLACK = 2.0**-19
# Each seed is used both ways, so that a ReLU which is just off is seen to come on.
SHAKINGS = [(seed, sign) for sign in (1, -1) for seed in range(8)]
TIMES_EAGERS_ERROR = 16
OF_A_SLICE = 6 / 16  # the root mean square of many elements is steadier than one element
SMALLEST_SLICE = 16
OF_A_WHOLE = 1 / 25  # of the shaking of a wide dtype, which leaves 40 times its rounding
SLIGHT = 1e-3  # of the values. Only so much can be put down to a less exact way of computing them
BY_LUCK = 0.01  # of a few values. Only so much can be put down to eager's luck
JUMPS = 0.02  # of a gradient. Only so much can be put down to kinks that rounding has crossed
NO_DIGITS = 0.25  # noise of this share of a value leaves nothing to judge it by
FARTHEST = 0.4  # from eager, as a share of the values. No rounding excuses more
RARE = 0.01  # a deep model in half precision loses a few of its tokens, which a backend may get right


class Spread:
    """How far each element strays in the shaken runs. A run is made only when those before it fall short."""

    def __init__(self, run: Callable[[int, int], Mapping[Hashable, np.ndarray]]) -> None:
        """`run(seed, sign)` gives the distance that each leaf moved."""
        self._run, self._pending = run, iter(SHAKINGS)
        self._squares: dict[Hashable, tuple[int, np.ndarray]] = {}
        self._widest: dict[Hashable, np.ndarray] = {}

    def estimates(self, leaf: Hashable) -> Iterator[np.ndarray]:
        """Each is at least the one before, so what passes one would pass the last."""
        if leaf in self._widest:
            yield self._widest[leaf]
        for shaking in self._pending:
            for key, distance in self._run(*shaking).items():
                count, total = self._squares.get(key, (0, np.zeros(())))
                with np.errstate(over="ignore"):
                    self._squares[key] = count, total = count + 1, total + np.square(distance, dtype=float)
                self._widest[key] = np.maximum(self._widest.get(key, 0), np.sqrt(total / count))
            if leaf in self._widest:
                yield self._widest[leaf]


@dataclass(frozen=True)
class Values:
    """One leaf, from the backend, from eager and in float64. What is not finite in eager is 0 here."""

    got: np.ndarray
    want: np.ndarray
    truth: np.ndarray
    dtype: str

    @classmethod
    def of(cls, actual: Any, eager: Any, exact: Any, dtype: str) -> "Values":
        arrays = [as_array(each) for each in (actual, eager, exact)]
        finite = np.isfinite(arrays[1])
        got, want, truth = (np.where(finite, x, 0).astype(np.result_type(x, float)) for x in arrays)
        return cls(got, want, truth, dtype)

    def by_size(self) -> np.ndarray:
        """Numbers too small to hold in full may be flushed to zero."""
        underflow = 2.0**-22 if self.dtype == "float16" else 1e-300 if "64" in self.dtype else 1e-37
        return np.maximum(2 * SHAKE[self.dtype] * abs(self.truth), underflow)

    def least_allowed(self) -> np.ndarray:
        """What is allowed with no shaking."""
        return np.maximum(self.by_size(), TIMES_EAGERS_ERROR * abs(self.want - self.truth))


def is_surely_rounding(values: Values) -> bool:
    """A quick test, by the size of each element and of the smallest row or column through it."""
    size = abs(values.want)
    axes = [axis for axis, length in enumerate(size.shape) if length > 1]
    around = [np.broadcast_to(size.mean(axis, keepdims=True), size.shape) for axis in axes]
    scale = np.maximum(size, np.minimum.reduce(around)) if len(axes) > 1 else size
    return bool((abs(values.got - values.want) <= OF_A_SLICE * 2 * SHAKE[values.dtype] * scale).all())


def is_slight_rounding(values: Values, estimates: Iterable[np.ndarray]) -> bool:
    """Eager may be far more exact than it need be, as when it sums in a wider dtype or is float64 itself."""
    errors, sizes = norms(abs(values.got - values.truth).ravel()), norms(abs(values.truth).ravel())
    if any(error > SLIGHT * size for error, size in zip(errors, sizes, strict=True)):
        return False
    return any(
        all(error <= OF_A_WHOLE * most for error, most in zip(errors, norms(spread.ravel()), strict=True))
        for spread in islice(estimates, 3)
    )


def is_lucky_in_eager(values: Values, estimates: Iterable[np.ndarray]) -> bool:
    """A loss is one sample of the noise, which under autocast is far more than its own dtype suggests."""
    error, size = abs(values.got - values.truth).max(), abs(values.truth).max()
    if values.truth.size >= SMALLEST_SLICE or not SLIGHT * size < error <= BY_LUCK * size:
        return False
    return any(error <= OF_A_SLICE * spread.max() for spread in estimates)


def worst_part(whole: Comparison, values: Values, estimates: Iterable[np.ndarray]) -> Comparison:
    """`whole`, which passed, unless some part is off by more than its own noise explains."""
    error, least, spread = abs(values.got - values.truth), values.least_allowed(), None
    for spread in chain([None], estimates):
        allowed = least if spread is None else np.maximum(least, spread)
        if (error <= allowed).all() and _worst_slice(error, allowed)[0] <= 1:
            return whole
    of_slices, of_elements = 1.0, 1.0
    if isinstance(whole.name, Gradient) and spread is not None:
        of_slices, of_elements = _eagers_own_excess(values, spread)
    excess, place = _worst_slice(error, allowed * of_slices)
    if excess <= 1 and spread is not None:  # with no shaken run, only a slice has enough samples
        ratio = error / (allowed * of_elements)
        excess, place = float(ratio.max()), np.unravel_index(ratio.argmax(), ratio.shape)
    return _at(place, whole, values, excess, float(np.max(allowed[place]))) if excess > 1 else whole


def _eagers_own_excess(values: Values, spread: np.ndarray) -> tuple[float, float]:
    """In its worst slice and element. Where many kinks are crossed, the shaken runs miss some jumps."""
    error, allowed = abs(values.want - values.truth), np.maximum(values.by_size(), spread)
    if _rms(error) <= JUMPS * _rms(values.truth):
        return 1.0, 1.0
    return max(_worst_slice(error, allowed)[0], 1.0), max(float((error / allowed).max()), 1.0)


def of_a_gradient(whole: Comparison, values: Values, estimates: Iterable[np.ndarray]) -> Comparison | None:
    """None if it is to be judged as an output is.

    A gradient may be zero but for rounding, as that of a bias before a norm is. And it jumps wherever
    rounding turns a ReLU on or off. Eager's own error shows neither, and the shaken runs show both.
    """
    error, noise, size = (
        _rms(x).item() for x in (values.got - values.truth, values.want - values.truth, values.truth)
    )
    is_zero = size <= noise
    if not (is_zero or error <= (JUMPS * size if whole.wrong else 2 * noise)):
        return None
    passing = replace(whole, excess=min(whole.excess, 1.0), sensitivity=0.0 if is_zero else whole.sensitivity)
    found = worst_part(passing, values, estimates)
    if found.wrong:
        return whole if whole.wrong else found
    return replace(found, sensitivity=JUMPS) if whole.wrong and not is_zero else found


def lost_digits(whole: Comparison, values: Values) -> Comparison | None:
    """Rounding as large as the result would excuse anything. There, only eager's own answer passes."""
    size, noise, distance = abs(values.want), values.want - values.truth, abs(values.got - values.want)
    if _rms(distance) > FARTHEST * _rms(size):
        return replace(_at((), whole, values, 2.0, 0.0, from_eager=True), lost=True)
    as_eager = max(1e-3, 8 * EPSILON[values.dtype])
    for others in [tuple(range(size.ndim)), *_slicings(size.shape)]:
        is_lost = (abs(noise) > NO_DIGITS * abs(values.truth)).mean(others, keepdims=True) > 0.5
        if not is_lost.any():
            continue
        scale = _rms(size, others)
        if len(others) < size.ndim:  # a constant channel is one sample, and may be near zero by chance
            is_lost &= noise.std(others, keepdims=True) > NO_DIGITS * scale
        if is_lost.mean() <= RARE:
            error = _rms(values.got - values.truth, others)
            is_lost &= error > np.minimum(_rms(noise, others), FARTHEST * _rms(values.truth, others))
        if (found := is_lost & (_rms(distance, others) > as_eager * scale)).any():
            place = _slice_at(found.argmax(), found.shape, others)
            return replace(_at(place, whole, values, 2.0, 0.0, from_eager=True), lost=True)
    return None


def _slicings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """For each axis whose slices are large enough, the axes that lie within one slice."""
    size = int(np.prod(shape))
    return [
        tuple(other for other in range(len(shape)) if other != axis)
        for axis, length in enumerate(shape)
        if length > 1 and size // length >= SMALLEST_SLICE
    ]


def _worst_slice(error: np.ndarray, allowed: np.ndarray) -> tuple[float, tuple[Any, ...]]:
    found: list[tuple[float, tuple[Any, ...]]] = [(0.0, ())]
    squares = np.square(error / allowed)
    for others in _slicings(error.shape):
        excess = np.sqrt(squares.mean(others, keepdims=True)) / OF_A_SLICE
        found.append((float(excess.max()), _slice_at(excess.argmax(), excess.shape, others)))
    return max(found, key=lambda pair: pair[0])


def _slice_at(flat: Any, shape: tuple[int, ...], others: tuple[int, ...]) -> tuple[Any, ...]:
    place = [slice(None) if axis in others else at for axis, at in enumerate(np.unravel_index(flat, shape))]
    return () if len(others) == len(shape) else tuple(place)


def _rms(values: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.sqrt(np.square(values).mean(axes, keepdims=True))


def _at(
    place: tuple[Any, ...],
    whole: Comparison,
    values: Values,
    excess: float,
    tolerance: float,
    from_eager: bool = False,
) -> Comparison:
    got, want, truth = values.got[place], values.want[place], values.truth[place]
    return replace(
        whole,
        error=rough(np.max(abs(got - (want if from_eager else truth)))),
        rounding=rough(np.max(abs(want - truth))),
        size=rough(np.max(abs(want))),
        excess=excess,
        tolerance=tolerance,
        place=", ".join(":" if isinstance(at, slice) else str(at) for at in place),
    )
