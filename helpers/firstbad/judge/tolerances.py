"""A repro's tolerances: above the noise of a mended release, and below the bug."""

import contextlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firstbad.judge.compare import EPSILON
from firstbad.judge.expected import Expected, Leaves, Narrowed, UnderTf32
from firstbad.judge.leaves import SideEffect, as_array, dtype_name, is_array

# An element may be off by these shares of its own size and of its neighbours' size, plus this much.
Tolerance = tuple[float, float, float]
EXACT: Tolerance = (0, 0, 0)
# Multiples of the measured noise. Another order of summation can cost much more, while the error stays tiny.
ROOM, ROOM_WHILE_TINY, TINY = 8.0, 1000.0, 1e-4
WELL_APART = 100.0
NARROW_EPSILONS = 4  # what a whole piece loses in a narrower dtype


@dataclass(frozen=True)
class Sample:
    """One leaf of one call."""

    want: np.ndarray
    epsilon: float
    healthy: list[np.ndarray]  # other results that the verdict accepts
    faulty: np.ndarray | None


@dataclass(frozen=True)
class Check:
    tolerances: list[Tolerance | None]  # for each output; None if rounding alone can change it
    of_side_effects: Tolerance | None
    differences: list[Any]  # what the script should report


def calibrate(expected: Sequence[Expected], results: Sequence[Leaves]) -> Check:
    """`results` are the backend's, as far as it got."""
    outputs: list[list[Sample]] = []
    effects: list[Sample] = []
    for call, wanted in enumerate(expected):
        found = results[call] if call < len(results) else {}
        others = _other_results(wanted, has_crashed=not found)
        for name in filter(lambda name: is_array(wanted.eager[name]), wanted.eager):
            sample = _sample(wanted, name, found.get(name), others)
            if isinstance(name, SideEffect):
                effects.append(sample)
            else:
                outputs.append([sample])
    groups = [*outputs, effects]
    tolerances = list(map(_tolerance, groups))
    differences = [
        difference(sample.faulty, sample.want, tolerance)
        for group, tolerance in zip(groups, tolerances, strict=True)
        for sample in group
        if sample.faulty is not None and tolerance
    ]
    return Check(tolerances[:-1], tolerances[-1], list(filter(None, differences)))


def _other_results(expected: Expected, has_crashed: bool) -> list[Leaves]:
    """The reference under TF32. It counts as healthy only where this backend's verdict allows for it."""
    runs: list[Leaves] = []
    if not isinstance(expected, UnderTf32):
        return runs
    if has_crashed and expected.needs_evidence and not shutil.which("nvidia-smi"):
        return runs  # neither a result nor a GPU suggests that this callable uses it
    for truncate in (False, True):
        with contextlib.suppress(Exception):  # not every operation can be emulated
            if emulated := expected.under_tf32(replace(expected.uses, truncates=truncate)):
                runs.append(emulated.eager)
    return runs


def _sample(expected: Expected, name: str, actual: Any, others: Sequence[Leaves]) -> Sample:
    eager = expected.eager[name]
    epsilon = EPSILON.get(dtype_name(eager), 0) / 2
    if isinstance(expected, Narrowed):
        epsilon = NARROW_EPSILONS * EPSILON[expected.dtype]
    is_wrong = is_array(actual) and expected.compare_one(name, actual).wrong
    healthy: list[Any] = [expected.exact[name], None if is_wrong else actual]
    healthy += [
        run[name] for run in others if name in run and not expected.compare_one(name, run[name]).wrong
    ]
    want = as_array(eager)
    alike = [as_array(each) for each in healthy if is_array(each) and tuple(each.shape) == want.shape]
    return Sample(want, epsilon, alike, as_array(actual) if is_wrong else None)


def _tolerance(samples: Sequence[Sample]) -> Tolerance | None:
    floats = [each for each in samples if each.want.dtype.kind in "fc" and each.want.size]
    if not floats:
        # The first healthy result is the float64 one, whose near ties say nothing of a backend's.
        tips = any((other != each.want).any() for each in samples for other in each.healthy[1:])
        return None if tips and all(each.faulty is None for each in samples) else EXACT
    # The usual measure first. A flat floor suits a nearly dead channel, and a low one a lone small element.
    whole = max(float(typical(_wide(each.want).reshape(-1)).max()) for each in floats)
    shapes: list[Tolerance] = [(1, 1, 0), (1, 0, whole), *((1, 0.01**power, 0) for power in range(1, 6))]
    readings = {shape: _noise_and_bug(floats, shape) for shape in shapes}
    shape = max(readings, key=lambda each: min(readings[each][1] / readings[each][0], WELL_APART))
    noise, bug = readings[shape]
    level = min(max(ROOM * noise, min(ROOM_WHILE_TINY * noise, TINY)), math.sqrt(noise * bug), bug / 1.5)
    own, nearby, absolute = (float(f"{level * part:.2g}") for part in shape)
    return own, nearby, absolute


def _noise_and_bug(samples: Sequence[Sample], shape: Tolerance) -> tuple[float, float]:
    """Both as multiples of `shape`. A bug that any tolerance would show, or none, is infinite."""
    noise, bug = EPSILON["float64"], 0.0
    for sample in samples:
        want = _wide(sample.want)
        with np.errstate(all="ignore"):
            unit = shape[0] * abs(want) + shape[1] * typical(want) + shape[2]
            for other in sample.healthy:
                errors = abs(other - want) / unit
                noise = max(noise, np.max(errors, where=np.isfinite(errors), initial=0))
            if sample.faulty is not None and sample.faulty.shape == want.shape:
                errors = np.nan_to_num(abs(sample.faulty - want) / unit, nan=np.inf, posinf=np.inf)
                is_same = (sample.faulty == want) | (np.isnan(want) & np.isnan(sample.faulty))
                if not is_same.all():
                    bug = max(bug, np.max(errors, where=~is_same, initial=0))
        noise = max(noise, sample.epsilon)
    return float(noise), float(bug) or math.inf


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(array, float))


# The check of a repro.py. These functions are copied into it, so they use NumPy and nothing else.


def typical(want: np.ndarray) -> np.ndarray:
    """The size of the values in each element's row and channel. A mask's fill does not count."""
    size = np.where(np.isfinite(want) & (want.real > -8192), abs(want), 0)
    long_enough = [axis for axis, length in enumerate(size.shape) if size.size >= 8 * length]
    scale = np.array(size.max() or 1.0)
    for kept in (None, *long_enough):
        others = tuple(axis for axis in range(size.ndim) if axis != kept)
        factor = np.sqrt(np.mean((size / scale) ** 2, others, keepdims=True))
        scale = scale * np.where(factor > 0, factor, 1)
    return scale


@np.errstate(all="ignore")
def difference(got: np.ndarray, want: np.ndarray, tolerance: Tolerance) -> tuple | None:
    """If `got` differs by more than rounding explains: in what, by what share of its size, and in words."""
    if got.shape != want.shape:
        return "shape", 1.0, f"has shape {got.shape}, not {want.shape}"
    wrong = (got != want) & ((got == got) | (want == want))  # NaN equals NaN
    if want.dtype.kind not in "fc" or not wrong.any():
        return ("value", 1.0, f"differs in {wrong.sum()} of {want.size} elements") if wrong.any() else None
    want = want.astype(np.result_type(want, float))
    (own, nearby, absolute), scale = tolerance, typical(want)
    error = np.where(np.isfinite(got - want), abs(got - want), np.inf)
    wrong &= np.isinf(error) | (error > own * abs(want) + nearby * scale + absolute)
    if not wrong.any():
        return None
    share = (error / np.fmax(np.nan_to_num(abs(want)), scale))[wrong].max()
    return (
        "value",
        float(share),
        (
            f"differs in {wrong.sum()} of {want.size} elements, by up to {share:.2g} of their size "
            f"(greatest absolute difference: {error[wrong].max():.2g})"
        ),
    )
