"""Describe a tensor without giving it away: its range rounded outwards, or the plain pattern that it is."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from firstbad.locate.shareable import LONGEST_LIST, is_plain, rounded

PUBLIC_FILL = 9e3  # at least this far below zero, a constant is a mask's fill rather than a weight


@dataclass(frozen=True)
class Sketch:
    kind: str  # full, tril, triu, count, mask, distinct, integers, normal, uniform, words
    numbers: tuple[Any, ...] = ()


def sketch(array: np.ndarray, attempt: int) -> Sketch:
    """Later attempts vary what is uncertain: how dense a mask is, and how values are spread."""
    if array.dtype.kind in "OSU":
        return Sketch("words")
    if array.size == 0:
        return Sketch("full", (0,))
    if np.iscomplexobj(array):
        array = array.real
    low, high = array.min().item(), array.max().item()
    if _is_fill(low) and _is_fill(high) and ((array == low) | (array == high)).all():
        chosen = array == high
        low, high = (each if is_plain(each) else rounded(each) for each in (low, high))
        if chosen.all():
            return Sketch("full", (low,))
        for kind, diagonal in _triangles(chosen):
            return Sketch(kind, (diagonal, high, low))
        share = (round(float(chosen.mean()), 1), 0.5, 0.1, 0.9)[attempt % 4]
        return Sketch("mask", (min(max(share, 0.1), 0.9), high, low))
    if array.ndim and array.shape[-1] > 2 and (array == np.arange(array.shape[-1])).all():
        return Sketch("count")
    if array.dtype.kind in "iu":
        return _integers(array, low, high)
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


def numpy_source(array: np.ndarray, attempt: int) -> str:
    """An expression that draws such an array from `rng`."""
    shape, dtype, found = array.shape, f'"{array.dtype.name}"', sketch(array, attempt)
    numbers = [number_source(each) for each in found.numbers]
    match found.kind:
        case "words":
            return f'np.array([f"Word{{at}}" for at in range({array.size})], object).reshape({shape})'
        case "full":
            return f"np.full({shape}, {numbers[0]}, {dtype})"
        case "tril" | "triu":
            code = f"np.where(np.{found.kind}(np.ones({shape}), {numbers[0]}), {numbers[1]}, {numbers[2]})"
        case "mask":
            code = f"np.where(rng.random({shape}) < {numbers[0]}, {numbers[1]}, {numbers[2]})"
        case "count":
            code = f"np.broadcast_to(np.arange({shape[-1]}), {shape})"
        case "distinct":
            count = found.numbers[1] - found.numbers[0] + 1
            code = f"{numbers[0]} + rng.choice({count}, {shape}, replace=False)"
        case "integers":
            code = f"rng.integers({numbers[0]}, {numbers[1]}, {shape}, {dtype}, endpoint=True)"
        case "normal":
            code = f"rng.normal(0, {numbers[0]}, {shape}).clip({numbers[1]}, {numbers[2]})"
        case _:
            code = f"rng.uniform({numbers[0]}, {numbers[1]}, {shape})"
    return f"np.array({code}, {dtype})"


def _integers(array: np.ndarray, least: int, most: int) -> Sketch:
    """They are often indices, so the range must not grow away from zero, nor repeats appear."""
    digits = 2 if array.size > LONGEST_LIST else 1
    low, high = rounded(least, digits), rounded(most, digits)
    if array.size <= 2 or high - low >= 1 << 20 or len(np.unique(array)) < array.size:
        return Sketch("integers", (low, high))
    low = min(low, high - array.size + 1)
    if low < 0 <= least:  # such as a permutation, whose range is its size
        low, high = 0, array.size - 1
    return Sketch("distinct", (low, high))


def _is_fill(number: float) -> bool:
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
