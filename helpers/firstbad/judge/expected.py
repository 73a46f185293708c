"""What a run should give, with all that rounding can do to it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from firstbad.judge import parts
from firstbad.judge.compare import (
    EPSILON,
    LIMIT,
    Comparison,
    compare,
    compare_leaf,
    held_dtype,
    norms,
    rough,
    worst,
)
from firstbad.judge.leaves import Gradient, SideEffect, as_array, dtype_name, is_array
from firstbad.workers import cuda_has_started

Leaves = Mapping[str, Any]
# Of the least that is ever allowed. A result this near to eager passes, whatever eager's own error is.
SURELY_ROUNDING = 0.6
FAR = 30.0  # times what rounding explains: only a close call could account for that


class Once:
    """As `functools.cache`, but what it has worked out goes with it to another process."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._known: dict[Any, Any] = {}

    def __call__(self, *args: Any) -> Any:
        if args not in self._known:
            self._known[args] = self._function(*args)
        return self._known[args]


class Later(Mapping[str, Any]):
    """Leaves that are costly to make, and seldom needed."""

    def __init__(self, make: Callable[[], Leaves]) -> None:
        self._made = Once(make)

    def __getitem__(self, name: str) -> Any:
        return self._made()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._made())

    def __len__(self) -> int:
        return len(self._made())


@dataclass(frozen=True)
class Tf32:
    """Which operations keep only 10 mantissa bits of their operands."""

    products: bool = True
    convolutions: bool = True
    truncates: bool = False  # matrix products truncate too, where they would round
    convolutions_truncate: bool = True  # which of the two they do depends on the kernel


@dataclass
class CloseCalls:
    """What is known of a model's argmaxes, thresholds and casts to integers."""

    other_ways: Sequence[Leaves] = ()  # runs in which they fall the other way
    ranks: bool = False  # does it sort, or pick the largest?
    # For a leaf that holds the very indices of such a choice: do other indices select values that tie?
    selects_a_tie: Mapping[str, Callable[[np.ndarray], bool]] | None = None


@dataclass
class Expected:
    """All but `eager` and `exact` is made on demand."""

    eager: Leaves
    exact: Leaves
    close_calls: Callable[[], CloseCalls] = CloseCalls
    # Ever wider estimates of how far a leaf's elements stray, given its name and a narrower dtype or "".
    spread: Callable[[str, str], Iterable[np.ndarray]] = lambda name, dtype: ()
    under_tf32: "Callable[[Tf32], Expected | None]" = lambda tf32: None
    held_as: str = ""  # these two are handed to compare_leaf
    limit: float = LIMIT
    can_jump: bool = True  # false if the model is known to make no close calls

    @classmethod
    def around(cls, expected: "Expected", **own: Any) -> Self:
        """The same reference, for a subclass that judges in another way."""
        return cls(**{each.name: getattr(expected, each.name) for each in fields(Expected)}, **own)

    def compare(self, actual: Leaves) -> Comparison:
        if actual.keys() != self.eager.keys():
            return compare(actual, self.eager, self.exact)
        return worst(self.compare_one(name, actual[name]) for name in self.eager)

    def compare_one(self, name: str, actual: Any) -> Comparison:
        eager = self.eager[name]
        if isinstance(self.exact, Later):
            near = compare_leaf(name, actual, eager, eager, self.held_as, self.limit)
            if near.excess <= SURELY_ROUNDING:
                values = self._values(name, actual, eager)
                if not values or parts.is_surely_rounding(values):
                    return near
        plain = self.by_rounding(name, actual)
        if not plain.wrong or isinstance(eager, str) or isinstance(actual, str) or plain.kind != "value":
            return plain
        if not self.can_jump and FAR < plain.excess < np.inf:
            return plain
        return self._by_close_calls(name, actual, plain)

    def _values(self, name: str, actual: Any, exact: Any) -> parts.Values | None:
        """None if there are no floats that differ."""
        eager = self.eager[name]
        if isinstance(eager, str) or held_dtype(eager) not in EPSILON:
            return None
        if np.array_equal(as_array(actual), as_array(eager), equal_nan=True):
            return None
        return parts.Values.of(actual, eager, exact, self.held_as or held_dtype(eager))

    def by_rounding(self, name: str, actual: Any) -> Comparison:
        """First the leaf as a whole, and then its parts."""
        whole = compare_leaf(name, actual, self.eager[name], self.exact[name], self.held_as, self.limit)
        if whole.mismatch or not (values := self._values(name, actual, self.exact[name])):
            return whole
        if isinstance(name, Gradient) and (
            found := parts.of_a_gradient(whole, values, self.spread(name, ""))
        ):
            return found
        if whole.wrong:
            if parts.is_lucky_in_eager(values, self.spread(name, "")):
                return replace(whole, excess=1.0, sensitivity=parts.BY_LUCK)
            if not parts.is_slight_rounding(values, self.spread(name, "")):
                return whole
            whole = replace(whole, excess=1.0, sensitivity=parts.SLIGHT)
        return parts.lost_digits(whole, values) or parts.worst_part(whole, values, self.spread(name, ""))

    def _by_close_calls(self, name: str, actual: Any, plain: Comparison) -> Comparison:
        got, want, known = as_array(actual), as_array(self.eager[name]), self._close_calls
        if selects_a_tie := (known.selects_a_tie or {}).get(name):
            return Comparison(name=name, close_call=plain) if selects_a_tie(got) else plain
        ways = [as_array(way[name]) for way in known.other_ways if name in way]
        ways = [way for way in ways if way.shape == want.shape]
        if not ways or want.dtype.kind not in "biuf":
            return plain
        # The tolerance of one part says nothing of the others.
        excused = excused_by_ties(got, want, ways, 0.0 if plain.place else plain.tolerance, known.ranks)
        if not excused.any():
            return plain
        dtype = self.held_as or held_dtype(self.eager[name])
        as_arrays = replace(Expected.around(self), eager={name: want}, held_as=dtype)
        rest = as_arrays.by_rounding(name, np.where(excused, want, got))
        return plain if rest.wrong else replace(rest, close_call=plain)

    @cached_property
    def _close_calls(self) -> CloseCalls:
        return self.close_calls()


# What a close call can account for: an argmax, a threshold or a cast that fell the other way.

CROWDED = 3  # with this many different results at one place, there are likely more that no run gave


def excused_by_ties(
    got: np.ndarray, want: np.ndarray, ways: Sequence[np.ndarray], tolerance: float, ranks: bool
) -> np.ndarray:
    """For each element, can a close call have put it there? `ways` are runs in which they fell otherwise.

    If the model `ranks`, an integer may be an index, and one that is merely near a tied index is not tied.
    """
    with np.errstate(invalid="ignore"):
        reach = np.nan_to_num(np.max([abs(way.astype(float) - want) for way in ways], axis=0), posinf=0)
        distance = abs(got.astype(float) - want)
    moved = reach > tolerance
    if not moved.any():
        return moved
    seen = np.stack([want, *ways])
    if want.dtype.kind == "f":
        # A few runs may by chance move an element little, so it may go as far as those in line with it.
        in_line = [reach.max(axis, keepdims=True) for axis, length in enumerate(reach.shape) if length > 1]
        farthest = functools.reduce(np.minimum, in_line, np.asarray(reach.max()))
        found = (distance <= 3 * reach + tolerance) & (reach > 0) | moved & (distance <= 3 * farthest)
    elif ranks:
        crowded = (np.diff(np.sort(seen, axis=0), axis=0) != 0).sum(axis=0) + 1 >= CROWDED
        found = (seen == got).any(axis=0) | crowded & np.isin(got, seen[:, crowded])
    else:
        found = distance <= 3 * reach
    # Whichever way ties fall, they do not fill the result with one value.
    is_filled = _commonest(got[moved]) > 2 + 2 * max(_commonest(each[moved]) for each in seen)
    return (seen == got).any(axis=0) if is_filled else found


def _commonest(values: np.ndarray) -> int:
    return int(np.unique(values, return_counts=True)[1].max())


# Verdicts for a backend that rounds more coarsely than eager does: in TF32, or in a narrower dtype.

# A verdict that holds under TF32, which keeps 10 mantissa bits of each operand of a matrix product. An engine
# may use it whatever its flags say, and a real fault can be only ten times that noise. So the noise is not
# guessed: the reference runs again with its operands cut down as a GPU cuts them.

TF32_LIMIT = 3.0  # a healthy engine has the emulation's error, give or take a few percent
FEW = 256  # with fewer elements than this, the emulation's own error may be small by luck
BEYOND_TF32 = 0.1  # of the values. An error this large is not worth emulating for
ALIKE = 0.25  # correlation with the emulation's error. Weights round alike, however deep the model is


@dataclass
class UnderTf32(Expected):
    uses: Tf32 = Tf32()
    needs_evidence: bool = False  # nothing is known of the backend, so its error must look like TF32's

    def compare(self, actual: Leaves) -> Comparison:
        """One leaf that shows TF32's pattern vouches for those that are too small to show it."""
        found = super().compare(actual)
        if found.wrong and self.needs_evidence and actual.keys() == self.eager.keys():
            floats = (name for name, x in self.eager.items() if is_array(x) and dtype_name(x) == "float32")
            if any(self._looks_like_tf32(name, actual[name]) for name in floats):
                return replace(self, needs_evidence=False).compare(actual)
        return found

    def compare_one(self, name: str, actual: Any) -> Comparison:
        plain, eager = super().compare_one(name, actual), self.eager[name]
        if not plain.wrong or not is_array(eager) or plain.kind != "value":
            return plain
        if self.needs_evidence and not self._looks_like_tf32(name, actual):
            return plain
        if not (rounded := self._emulation(name, self.uses)):
            return plain
        emulated, exact = as_array(rounded.eager[name]), as_array(rounded.exact[name])
        if dtype_name(eager) != "float32" or np.array_equal(emulated, as_array(eager)):
            return rounded.compare_one(name, actual)  # for its near ties, and for a GPU whose eager is TF32
        how: dict[str, Any] = {"held_as": "float16"} if emulated.size < FEW else {"limit": TF32_LIMIT}
        found = replace(rounded, **how).compare_one(name, actual)
        if found.wrong and (truncated := self._emulation(name, replace(self.uses, truncates=True))):
            # Truncating has a bias that would hide a fault. So the result must have that very bias.
            centre = as_array(truncated.eager[name])
            with np.errstate(invalid="ignore"):
                noisy = np.where(np.isfinite(centre), centre + (emulated - exact), centre).astype(np.float32)
            biased = replace(rounded, eager={name: noisy}, exact={name: centre}, **how)
            if not (near := biased.by_rounding(name, actual)).wrong:
                found = near
        return replace(found, as_tf32=True)

    def _emulation(self, name: str, tf32: Tf32) -> Expected | None:
        found = self.under_tf32(tf32)
        return found if found and np.shape(found.eager.get(name, ())) == np.shape(self.eager[name]) else None

    def _looks_like_tf32(self, name: str, actual: Any) -> bool:
        if not is_array(actual) or actual.shape != self.eager[name].shape:
            return False
        got, want = as_array(actual), as_array(self.eager[name])
        size = got.size
        if got.dtype.kind == "f" and np.nansum(abs(got - want)) > BEYOND_TF32 * np.nansum(abs(want)):
            return False
        if size < FEW or dtype_name(actual) != "float32":  # these show no pattern
            if cuda_has_started():
                return True
            if size < 2 or dtype_name(actual) != "float32":
                return False
        exact = np.nan_to_num(as_array(self.exact[name]).astype(float).ravel(), posinf=0, neginf=0)

        def pattern(leaf: Any) -> np.ndarray:
            """The error, less any change of scale: a fault has those too."""
            error = np.nan_to_num(as_array(leaf).ravel() - exact, posinf=0, neginf=0)
            error -= exact * (error @ exact) / (exact @ exact or 1)
            return error / (np.linalg.norm(error) or 1)

        ways = [
            self.uses,
            replace(self.uses, convolutions_truncate=False),
            replace(self.uses, truncates=True),
        ]
        emulations = (self._emulation(name, way) for way in ways)
        least = min(max(ALIKE, 4 / size**0.5), 0.9)
        return any(pattern(each.eager[name]) @ pattern(actual) > least for each in emulations if each)


# Has a narrow dtype lost the answer? It always rounds, so the yardstick is its own epsilon.

# In epsilons. Healthy pretrained models stay within 6 by root mean square and 40 by the largest element.
OF_THE_SPREAD, OF_THE_SIZE, OF_THE_LARGEST = 16, 4, 64
MASKED, SURELY_MASKED = -9e3, -1e8


@dataclass
class Narrowed(Expected):
    dtype: str = "float16"

    def compare(self, actual: Leaves) -> Comparison:
        names = [name for name in self.eager if not isinstance(name, SideEffect)] or self.eager
        return worst(self.compare_one(name, actual.get(name, "missing")) for name in names)

    def compare_one(self, name: str, actual: Any) -> Comparison:
        original = self.eager[name]
        whole = compare_narrow(name, actual, original, self.dtype)
        if isinstance(name, Gradient) and not whole.mismatch and self._is_zero_but_for_rounding(name):
            return Comparison(name=name)
        if whole.wrong or not is_array(original) or as_array(original).dtype.kind != "f":
            return whole
        got, want = as_array(actual), as_array(original)
        got = np.where(_is_mask(got, want), want, got)
        values = parts.Values.of(got, want, want, self.dtype)
        return parts.worst_part(whole, values, self.spread(name, self.dtype))

    def _is_zero_but_for_rounding(self, name: str) -> bool:
        exact = as_array(self.exact[name])
        return bool(np.linalg.norm(exact) < np.linalg.norm(as_array(self.eager[name]) - exact))


def compare_narrow(name: str, actual: Any, original: Any, dtype: str) -> Comparison:
    if not (is_array(actual) or type(actual) is float) or as_array(original).dtype.kind not in "fc":
        return compare_leaf(name, actual, original, original)
    got, want = as_array(actual), as_array(original)
    got, want = (each.astype(np.result_type(want, float)) for each in (got, want))
    if got.shape == want.shape:
        masked = _is_mask(got, want)
        got, want = got[~masked], want[~masked]
    if (plain := compare_leaf(name, got, want, want)).mismatch:
        return Comparison(
            np.inf, 0, np.inf, name, plain.mismatch.replace("eager", "the original"), plain.kind
        )
    got, want = got[np.isfinite(want)], want[np.isfinite(want)]
    if not want.size:
        return Comparison(name=name)
    (largest, typical), (peak, size) = norms(abs(got - want)), norms(abs(want))
    epsilon = EPSILON[dtype]
    allowed = epsilon * max(OF_THE_SPREAD * float(want.std()), OF_THE_SIZE * size) or epsilon
    tolerance = epsilon * OF_THE_LARGEST * peak or epsilon
    excess = max(typical / allowed, largest / tolerance)
    return NarrowComparison(
        rough(largest),
        rough(largest / max(excess, 1e-30)),
        excess,
        name,
        tolerance=tolerance,
        size=rough(peak),
        sensitivity=allowed / size if size else 0.0,
    )


def _is_mask(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """A mask's fill does its job at any size."""
    masked = (got.real <= MASKED) & (want.real <= np.where(np.isinf(got), SURELY_MASKED, MASKED))
    with np.errstate(invalid="ignore"):
        return masked & (np.isinf(got) | (want.real <= SURELY_MASKED) | (abs(got - want) <= abs(want) / 64))


class NarrowComparison(Comparison):
    def __str__(self) -> str:
        if self.wrong:
            return f"{self.name} is off by {self.figures}, {self.excess:.2g} times what rounding explains"
        return f"within the rounding of that dtype (error {self.figures})"
