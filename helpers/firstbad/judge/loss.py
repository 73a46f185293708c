"""What a lossy conversion costs at a model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from firstbad.judge.expected import MASKED, Leaves
from firstbad.judge.leaves import as_array

LOST = 0.4  # docs/quantized.md says how this was set
FEW = 16  # elements. The error of fewer is large by chance, so all calls are taken together
WIPED, DWARFED = 0.8, 30  # a channel's relative error, and how many times larger another channel is
WORTH_KEEPING = 0.1  # a probability that is smaller may rightly round to 0
SAMPLE = 8192  # elements
FEWEST_CLASSES = 8  # to tell a common offset from the answer


@dataclass(frozen=True)
class Loss:
    """That of the worst output."""

    name: str = "output"
    error: float = 0.0  # the norm of the difference over that of the reference, in the worst call
    of_the_answer: float = 0.0  # the same without padding or, if that is more, without each row's offset too
    cosine: float = 1.0
    changed: int = 0  # rows whose largest element is another one
    rows: int = 0
    mismatch: str = ""
    wiped: float = 0.0  # the error of a small channel that is lost altogether

    @property
    def is_lost(self) -> bool:
        return max(self.of_the_answer, self.wiped) > LOST

    @property
    def cost(self) -> float:
        return max(self.error, self.wiped)

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name} {self.mismatch}"
        words = f"{self.name} has a relative error of {self.error:.3g}"
        if self.wiped:
            words += f" ({self.wiped:.2g} in a small channel, which is wiped out)"
        elif self.is_lost != (self.error > LOST):
            words += f" ({self.of_the_answer:.3g} without its {'offset' if self.is_lost else 'padding'})"
        top = f", and {self.changed} of {self.rows} top choices changed" if self.rows else ""
        cosine = f"{self.cosine:.3f}" if self.cosine < 0.9995 else "above 0.999"
        return f"{words}, with cosine {cosine}{top}"


def loss_of(got: Sequence[Leaves], want: Sequence[Leaves], feeds: Sequence[Leaves] = ()) -> Loss:
    """Each has the leaves of each call. A mask among the `feeds` tells which rows are padding."""
    losses = []
    for name in dict.fromkeys(name for call in want for name in call):
        calls = [call for call, found in enumerate(want) if name in found]
        pairs = [(as_array(got[call].get(name, [[]])), as_array(want[call][name])) for call in calls]
        losses.append(_of_an_output(name, pairs, [feeds[call] if feeds else {} for call in calls]))
    worst = max(losses, key=lambda each: each.cost, default=Loss())
    return replace(worst, of_the_answer=max((each.of_the_answer for each in losses), default=0.0))


def _without_padding(got: np.ndarray, want: np.ndarray, feed: Leaves) -> tuple[np.ndarray, np.ndarray]:
    masks = (np.asarray(x) for name, x in feed.items() if name.endswith("attention_mask"))
    mask = next((x for x in masks if x.shape == want.shape[:-1] and x.max(initial=0) == 1), None)
    return (got, want) if mask is None else (got[mask == 1], want[mask == 1])


def _of_an_output(name: str, calls: Sequence[tuple[np.ndarray, np.ndarray]], feeds: Sequence[Leaves]) -> Loss:
    for got, want in calls:
        if got.shape != want.shape:
            return Loss(name, np.inf, np.inf, mismatch=f"has shape {got.shape}, not {want.shape}")
    if calls[0][1].dtype.kind != "f":
        return _of_integers(name, calls)
    calls = [_comparable(*each) for each in calls]
    if not all(np.isfinite(got).all() for got, _ in calls):
        return Loss(name, np.inf, np.inf, mismatch="has NaN or infinity where the reference has a number")
    in_rows = [(a, b) for a, b in calls if b.size and b.ndim and b.shape[-1] > 1]
    answers = [_without_padding(*each, feed) for each, feed in zip(calls, feeds, strict=True)]
    centred = [
        (a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True))
        for a, b in answers
        if b.size and b.ndim and b.shape[-1] >= FEWEST_CLASSES
    ]
    got, want = (np.concatenate([each[side].ravel() for each in calls]) for side in (0, 1))
    sizes = np.linalg.norm(got) * np.linalg.norm(want)
    return Loss(
        name,
        _worst_call(calls),
        max(_worst_call(answers), _worst_call([(a, b) for a, b in centred if b.any()])),
        float(got @ want / sizes) if sizes else float(not (got.any() or want.any())),
        sum(int((a.argmax(-1) != b.argmax(-1)).sum()) for a, b in in_rows),
        sum(b.size // b.shape[-1] for _, b in in_rows),
        wiped=max(_wiped(*each) for each in answers),
    )


def _of_integers(name: str, calls: Sequence[tuple[np.ndarray, np.ndarray]]) -> Loss:
    """The commonest value is the background, and ids that a top-k picks may come in any order."""
    differing = 0
    for got, want in calls:
        rows = [x.reshape(-1, x.shape[-1]) for x in (got, want)] if want.ndim > 1 and want.size else []
        is_a_pick = rows and want.dtype.kind in "iu" and 1 < want.shape[-1] <= want.max() / 2
        if is_a_pick and np.diff(np.sort(rows[1])).all():
            differing += sum(len(np.setdiff1d(b, a)) for a, b in zip(*rows, strict=True))
        else:
            differing += int((got != want).sum())
    counts = np.unique(np.concatenate([want.ravel() for _, want in calls]), return_counts=True)[1]
    size, others = int(counts.sum()), int(counts.sum() - counts.max(initial=0))
    share = differing / max(others, min(size, FEW), 1)
    words = f"differs in {differing} of {size} elements, of which {others} are not its commonest value"
    return Loss(name, share, share, mismatch=words)


def _wiped(got: np.ndarray, want: np.ndarray) -> float:
    """The error of a channel that is lost beside far larger ones, as scores are beside boxes. Or 0."""
    for axis in (axis for axis, length in enumerate(want.shape) if length > 1 and want.size >= FEW * length):
        ours, theirs = (np.moveaxis(x, axis, 0).reshape(want.shape[axis], -1) for x in (got, want))
        errors, sizes = (np.linalg.norm(x, axis=1) for x in (ours - theirs, theirs))
        is_hidden = (sizes * DWARFED < sizes.max()) & (abs(theirs).max(axis=1) > WORTH_KEEPING)
        if (lost := is_hidden & (errors > WIPED * sizes)).any():
            return float((errors[lost] / sizes[lost]).max())
    return 0.0


def _worst_call(calls: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    if any(want.size < FEW for _, want in calls):
        got, want = (np.concatenate([each[side].ravel() for each in calls]) for side in (0, 1))
        return _relative(got, want)
    return max((_relative(*each) for each in calls), default=0.0)


def direction(got: Sequence[Leaves], want: Sequence[Leaves]) -> np.ndarray:
    """A sample of the errors, with each output of each call scaled to a norm of 1. Such vectors add up."""
    parts = [np.zeros(0)]
    for ours, theirs in zip(got, want, strict=True):
        for name, value in ((k, as_array(x)) for k, x in theirs.items() if as_array(x).dtype.kind == "f"):
            found = as_array(ours[name]) if np.shape(ours.get(name, [[]])) == value.shape else value
            picked = (
                np.random.default_rng(0).integers(value.size, size=SAMPLE)
                if value.size > SAMPLE
                else slice(None)
            )
            a, b = _comparable(found.ravel()[picked], value.ravel()[picked])
            parts.append(np.nan_to_num((a - b) / (np.linalg.norm(b) or 1), posinf=0, neginf=0))
    return np.concatenate(parts)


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
