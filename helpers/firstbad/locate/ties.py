"""What a close call can account for: an argmax, a threshold or a cast that fell the other way."""

import functools
from collections.abc import Sequence

import numpy as np

CROWDED = 3  # with this many different results at one place, there are likely more that no run gave


def excused(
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
