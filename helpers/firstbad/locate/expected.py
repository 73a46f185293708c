"""What a run should give, with all that rounding can do to it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from firstbad.locate.compare import LIMIT, Comparison, compare, compare_leaf, worst
from firstbad.locate.leaves import as_array, dtype_name, is_array

Leaves = Mapping[str, Any]
AFTER_THE_CALL = "after the call, "  # starts the name of a leaf that is a side effect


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

    def compare(self, actual: Leaves) -> Comparison:
        plain = compare(actual, self.eager, self.exact)
        if not plain.wrong or actual.keys() != self.eager.keys():
            return plain
        return worst(self.compare_one(name, actual[name]) for name in self.eager)

    def compare_one(self, name: str, actual: Any) -> Comparison:
        eager, exact = self.eager[name], self.exact[name]
        plain = compare_leaf(name, actual, eager, exact, self.held_as, self.limit)
        if not plain.wrong or not is_array(eager) or plain.kind in ("shape", "dtype"):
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
