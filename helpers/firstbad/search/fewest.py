"""The fewest parts of a model to keep in a wide type: modules of a torch model, or layers of a file."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

type Mends[T] = Callable[[tuple[T, ...]], bool]  # is the model right with just these kept?


def fewest[T](ranked: Sequence[T], mends: Mends[T], given: Sequence[T] = ()) -> tuple[T, ...]:
    """`ranked` has the costliest first, and all of it mends. `given` are kept whatever they cost."""
    others = [each for each in ranked if each not in given]
    count = bisect_left(range(len(others)), True, key=lambda count: mends((*given, *others[:count])))
    return without_spares((*given, *others[:count]), others[: max(count - 1, 0)][::-1], mends)


def without_spares[T](kept: tuple[T, ...], candidates: Sequence[T], mends: Mends[T]) -> tuple[T, ...]:
    """Let go of each candidate that is not needed, many at a time where that works."""
    fewer = tuple(each for each in kept if each not in candidates)
    if not candidates or mends(fewer):
        return fewer
    half = len(candidates) // 2
    for part in (candidates[:half], candidates[half:]) if half else ():
        kept = without_spares(kept, part, mends)
    return kept
