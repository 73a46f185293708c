"""The check of a repro.py. These functions are copied into it, so they use NumPy and nothing else."""

import numpy as np

# An element may be off by these shares of its own size and of its neighbours' size, plus this much.
Tolerance = tuple[float, float, float]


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
def difference(got: np.ndarray, want: np.ndarray, tolerance: Tolerance) -> str:
    """How `got` differs by more than rounding explains. Empty if it does not."""
    if got.shape != want.shape:
        return f"has shape {got.shape}, not {want.shape}"
    wrong = (got != want) & ((got == got) | (want == want))  # NaN equals NaN
    if want.dtype.kind not in "fc" or not wrong.any():
        return f"differs in {wrong.sum()} of {want.size} elements" if wrong.any() else ""
    want = want.astype(np.result_type(want, float))
    (own, nearby, absolute), scale = tolerance, typical(want)
    error = np.where(np.isfinite(got - want), abs(got - want), np.inf)
    wrong &= np.isinf(error) | (error > own * abs(want) + nearby * scale + absolute)
    if not wrong.any():
        return ""
    share = (error / np.fmax(np.nan_to_num(abs(want)), scale))[wrong].max()
    return (
        f"differs in {wrong.sum()} of {want.size} elements, by up to {share:.2g} of their size "
        f"(greatest absolute difference: {error[wrong].max():.2g})"
    )
