"""What a run should give, with all that rounding can do to it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from firstbad.locate import parts, ties
from firstbad.locate.compare import EPSILON, LIMIT, Comparison, compare, compare_leaf, held_dtype, worst
from firstbad.locate.leaves import as_array

Leaves = Mapping[str, Any]
AFTER_THE_CALL = "after the call, "  # starts the name of a leaf that is a side effect
# Of the least that is ever allowed. A result this near to eager passes, whatever eager's own error is.
SURELY_ROUNDING = 0.6
FAR = 30.0  # times what rounding explains: only a close call could account for that


class Later(Mapping[str, Any]):
    """Leaves that are costly to make, and seldom needed."""

    def __init__(self, make: Callable[[], Leaves]) -> None:
        self._made = cache(make)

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
        if whole.wrong:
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
        excused = ties.excused(got, want, ways, 0.0 if plain.place else plain.tolerance, known.ranks)
        if not excused.any():
            return plain
        dtype = self.held_as or held_dtype(self.eager[name])
        as_arrays = replace(Expected.around(self), eager={name: want}, held_as=dtype)
        rest = as_arrays.by_rounding(name, np.where(excused, want, got))
        return plain if rest.wrong else replace(rest, close_call=plain)

    @cached_property
    def _close_calls(self) -> CloseCalls:
        return self.close_calls()
