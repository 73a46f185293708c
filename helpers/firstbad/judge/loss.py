"""What a lossy conversion costs at a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from firstbad.judge.expected import MASKED, Leaves
from firstbad.judge.leaves import as_array

LOST = 0.4  # docs/quantized.md says how this was set
FEW = 16  # elements. The error of fewer is large by chance, so all calls are taken together
FEWEST_CLASSES = 8  # to tell a common offset from the answer


@dataclass(frozen=True)
class Loss:
    """That of the worst output."""

    name: str = "output"
    error: float = 0.0  # the norm of the difference over that of the reference, in the worst call
    centred: float = 0.0  # the largest such figure with each row's mean taken off, as softmax does
    cosine: float = 1.0
    changed: int = 0  # rows whose largest element is another one
    rows: int = 0
    mismatch: str = ""

    @property
    def is_lost(self) -> bool:
        return max(self.error, self.centred) > LOST

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name} {self.mismatch}"
        words = f"{self.name} has a relative error of {self.error:.3g}"
        if self.error <= LOST < self.centred:
            words += f" ({self.centred:.3g} without its common offset)"
        top = f", and {self.changed} of {self.rows} top choices changed" if self.rows else ""
        return f"{words}, with cosine {self.cosine:.6g}{top}"


def loss_of(got: Sequence[Leaves], want: Sequence[Leaves]) -> Loss:
    """Each has the leaves of each call."""
    losses = []
    for name in dict.fromkeys(name for call in want for name in call):
        calls = [(ours, theirs) for ours, theirs in zip(got, want, strict=True) if name in theirs]
        pairs = [(as_array(ours.get(name, [[]])), as_array(theirs[name])) for ours, theirs in calls]
        losses.append(_of_an_output(name, pairs))
    return max(losses, key=lambda each: (each.is_lost, each.error), default=Loss())


def _of_an_output(name: str, calls: Sequence[tuple[np.ndarray, np.ndarray]]) -> Loss:
    for got, want in calls:
        if got.shape != want.shape:
            return Loss(name, np.inf, mismatch=f"has shape {got.shape}, not {want.shape}")
    if calls[0][1].dtype.kind != "f":
        differing, size = sum(int((a != b).sum()) for a, b in calls), sum(b.size for _, b in calls)
        return Loss(name, differing / max(size, 1), mismatch=f"differs in {differing} of {size} elements")
    calls = [_comparable(*each) for each in calls]
    if not all(np.isfinite(got).all() for got, _ in calls):
        return Loss(name, np.inf, mismatch="has NaN or infinity where the reference has a number")
    in_rows = [(a, b) for a, b in calls if b.size and b.ndim and b.shape[-1] > 1]
    centred = [
        (a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True))
        for a, b in in_rows
        if b.shape[-1] >= FEWEST_CLASSES
    ]
    got, want = (np.concatenate([each[side].ravel() for each in calls]) for side in (0, 1))
    sizes = np.linalg.norm(got) * np.linalg.norm(want)
    return Loss(
        name,
        _worst_call(calls),
        _worst_call([(a, b) for a, b in centred if b.any()]),
        float(got @ want / sizes) if sizes else float(not (got.any() or want.any())),
        sum(int((a.argmax(-1) != b.argmax(-1)).sum()) for a, b in in_rows),
        sum(b.size // b.shape[-1] for _, b in in_rows),
    )


def _worst_call(calls: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    if any(want.size < FEW for _, want in calls):
        got, want = (np.concatenate([each[side].ravel() for each in calls]) for side in (0, 1))
        return _relative(got, want)
    return max((_relative(*each) for each in calls), default=0.0)


def distance(got: np.ndarray, want: np.ndarray) -> float:
    """The relative error of one value."""
    if got.shape != want.shape:
        return np.inf
    if want.dtype.kind != "f":
        return float((got != want).sum() / max(want.size, 1))
    return _relative(*_comparable(as_array(got), want, np.float32))


def _relative(got: np.ndarray, want: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        error, size = np.linalg.norm((got - want).ravel()), np.linalg.norm(want.ravel())
        return float(np.nan_to_num(error / size if error else 0.0, nan=np.inf, posinf=np.inf))


def _comparable(got: np.ndarray, want: np.ndarray, dtype: type = float) -> tuple[np.ndarray, np.ndarray]:
    """Without what the reference has no number for, and without a mask's fill, which works at any size."""
    got, want = got.astype(dtype, copy=False), want.astype(dtype, copy=False)
    if not want.size or (want.min() > MASKED and want.max() < np.inf):
        return got, want
    is_fill = (want <= MASKED) & (got <= MASKED) & (want.max(where=np.isfinite(want), initial=0) < -MASKED)
    left_out = is_fill & (want > MASKED).any() | np.isnan(want) | (np.isinf(want) & (got == want))
    return np.where(left_out, 0, got), np.where(left_out, 0, want)
