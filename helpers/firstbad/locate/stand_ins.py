"""Describe a tensor without giving it away: its range rounded outwards, or the plain pattern that it is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

PUBLIC_FILL = 1e4  # at least this large, a constant is a mask's fill rather than a weight


@dataclass(frozen=True)
class Sketch:
    kind: str  # full, tril, triu, count, mask, distinct, integers, normal, uniform
    numbers: tuple[Any, ...] = ()


def sketch(array: np.ndarray, attempt: int) -> Sketch:
    """Later attempts vary what is uncertain: how dense a mask is, and how values are spread."""
    if array.size == 0:
        return Sketch("full", (0,))
    if np.iscomplexobj(array):
        array = array.real
    low, high = array.min().item(), array.max().item()
    if low == high and _is_plain(low):
        return Sketch("full", (low,))
    if _is_plain(low) and _is_plain(high) and ((array == low) | (array == high)).all():
        chosen = array == high
        for kind, diagonal in _triangles(chosen):
            return Sketch(kind, (diagonal, high, low))
        share = (round(float(chosen.mean()), 1), 0.5, 0.1, 0.9)[attempt % 4]
        return Sketch("mask", (min(max(share, 0.1), 0.9), high, low))
    if array.ndim and array.shape[-1] > 2 and (array == np.arange(array.shape[-1])).all():
        return Sketch("count")
    if array.dtype.kind in "iu":  # often indices, so the range must not grow, nor repeats appear
        distinct = len(np.unique(array)) == array.size and high - low < 1 << 20
        return Sketch("distinct" if distinct and array.size > 2 else "integers", _inwards(low, high))
    finite = array[np.isfinite(array) & (abs(array) < 1e30)].astype(float)
    if not finite.size:
        return Sketch("uniform", (-1.0, 1.0))
    low, high = _outwards(finite.min(), math.floor), _outwards(finite.max(), math.ceil)
    if low == high:
        low, high = low - abs(low) / 10, high + abs(high) / 10
    heavy_tails = low < 0 < high and finite.size > 16 and high - low > 5 * finite.std()
    if heavy_tails and attempt % 2 == 0:
        return Sketch("normal", (float(f"{finite.std():.1g}"), low, high))
    return Sketch("uniform", (low, high))


def number_source(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _inwards(low: int, high: int) -> tuple[int, int]:
    """Large bounds may be token ids, so they are rounded too."""
    unit = 10 ** max(len(str(high - low)) - 2, 0)
    return -(-low // unit) * unit, high // unit * unit


def _is_plain(number: float) -> bool:
    return number in (0, 1, -1) or (isinstance(number, float) and number <= -PUBLIC_FILL)


def _outwards(number: float, direction: Any) -> float:
    if number == 0:
        return 0.0
    unit = 10.0 ** math.floor(math.log10(abs(number)))
    return float(f"{direction(number / unit) * unit:.2g}")


def _triangles(chosen: np.ndarray) -> list[tuple[str, int]]:
    if chosen.ndim < 2 or min(chosen.shape[-2:]) < 2:
        return []
    ones, shift = np.ones(chosen.shape[-2:], dtype=bool), chosen.shape[-1] - chosen.shape[-2]
    return [
        (kind, diagonal)
        for kind in ("tril", "triu")
        for diagonal in (0, -1, 1, shift)
        if (chosen == getattr(np, kind)(ones, diagonal)).all()
    ]
