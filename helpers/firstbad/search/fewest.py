"""The fewest things that mend a model: modules or layers kept in a wide type, or optimisers kept off."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np

type Mends[T] = Callable[[tuple[T, ...]], bool]  # is the model right with just these kept?


def by_what_is_left[T](errors: Mapping[T, np.ndarray]) -> list[T]:
    """Each in turn is the one whose removal leaves the least sum, since errors may add up or cancel."""
    if not errors:
        return []
    vectors, names = np.stack(list(errors.values())), list(errors)
    products, pending, order = vectors @ vectors.T, list(range(len(names))), []
    with_the_sum = products.sum(axis=1)
    while pending:
        pending.remove(best := max(pending, key=lambda at: 2 * with_the_sum[at] - products[at, at]))
        with_the_sum -= products[best]
        order.append(names[best])
    return order


def shortest_start[T](ranked: Sequence[T], mends: Mends[T], guess: int) -> tuple[T, ...]:
    """`ranked` has the costliest first, and all of it mends. Steps grow, from the count that is guessed."""
    failing, passing, count, step = -1, len(ranked), guess, 1
    while failing < count < passing:
        if mends(tuple(ranked[:count])):
            passing, count = count, count - step
        else:
            failing, count = count, count + step
        step *= 2
    counts = range(failing + 1, passing)
    return tuple(ranked[: counts.start + bisect_left(counts, True, key=lambda x: mends(tuple(ranked[:x])))])


def without_spares[T](kept: tuple[T, ...], candidates: Sequence[T], mends: Mends[T]) -> tuple[T, ...]:
    """Let go of each candidate that is not needed, many at a time where that works."""
    fewer = tuple(each for each in kept if each not in candidates)
    if not candidates or mends(fewer):
        return fewer
    half = len(candidates) // 2
    for part in (candidates[:half], candidates[half:]) if half else ():
        kept = without_spares(kept, part, mends)
    return kept
