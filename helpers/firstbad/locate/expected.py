"""What a run should give, with all that rounding can do to it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from firstbad.locate.compare import LIMIT, Comparison, compare, compare_leaf, worst
from firstbad.locate.leaves import as_array, dtype_name, is_array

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


@dataclass
class Expected:
    eager: Leaves
    exact: Leaves
    # Runs in which close calls (an argmax, a threshold, a cast to int) fall the other way. Made on demand.
    other_ways: Callable[[], Iterable[Leaves]] = field(default=lambda: ())
    # The same with TF32's operands, rounded or (given True) truncated. Made on demand.
    under_tf32: "Callable[[bool], Expected | None] | None" = None
    held_as: str = ""  # these two are handed to compare_leaf
    limit: float = LIMIT
    can_jump: bool = True  # false if the model is known to make no close calls

    def compare(self, actual: Leaves) -> Comparison:
        if actual.keys() != self.eager.keys():
            return compare(actual, self.eager, self.exact)
        return worst(self.compare_one(name, actual[name]) for name in self.eager)

    def compare_one(self, name: str, actual: Any) -> Comparison:
        eager = self.eager[name]
        if isinstance(self.exact, Later):
            near = compare_leaf(name, actual, eager, eager, self.held_as, self.limit)
            if near.excess <= SURELY_ROUNDING:
                return near
        exact = self.exact[name]
        plain = compare_leaf(name, actual, eager, exact, self.held_as, self.limit)
        if not plain.wrong or not is_array(eager) or plain.kind in ("shape", "dtype"):
            return plain
        if not self.can_jump and FAR < plain.excess < np.inf:
            return plain
        got, want = as_array(actual), as_array(eager)
        ways = [as_array(way[name]) for way in self._other_ways if name in way]
        ways = [way for way in ways if way.shape == want.shape]
        if not ways or np.iscomplexobj(want):
            return plain
        with np.errstate(invalid="ignore"):
            reach = np.nan_to_num(np.max([abs(way.astype(float) - want) for way in ways], axis=0), posinf=0)
            distance = abs(got.astype(float) - want)
        # Only elements that a close call moves are excused, and only about as far as one can move them.
        moved = reach > plain.tolerance
        excused = (distance <= 3 * reach + plain.tolerance) & (reach > 0) | moved & (
            distance <= 3 * reach.max()
        )
        if not moved.any():
            return plain
        rest = compare_leaf(
            name, np.where(excused, want, got), want, exact, self.held_as or dtype_name(eager), self.limit
        )
        return plain if rest.wrong else replace(rest, close_call=plain)

    @cached_property
    def _other_ways(self) -> list[Leaves]:
        return list(self.other_ways())
