"""An ONNX model with its inputs, judged against a reference that runs unoptimised."""

import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from firstbad.judge.compare import EPSILON, held_dtype
from firstbad.judge.expected import CloseCalls, Expected, Later, Leaves, Once, Tf32
from firstbad.judge.leaves import as_array, leaves
from firstbad.judge.outcomes import raise_if_of_the_machine
from firstbad.judge.parts import Spread
from firstbad.search.contracts import Backend
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.unoptimised import (
    DECISIONS,
    STILL,
    Feed,
    Jitter,
    Unoptimised,
    as_tf32,
    decisions,
    shaken,
)

TF32_UNITS = 2**11  # of float32's last place, in its typical rounding error
CLOSE_CALL_UNITS = 4
RANKINGS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"}


@dataclass
class OnnxProblem:
    model: Net | Path
    feeds: Sequence[Feed]
    names: Sequence[str]  # of the model's outputs
    reference: Net
    reference_feeds: Sequence[Feed]
    counterparts: Sequence[str]  # the reference's name for each output
    is_lazy: bool = False  # its rounding is measured only if the verdict turns on it
    remarks: list[str] = field(default_factory=list)
    _expected: list[Expected] = field(default_factory=list)

    def expected(self) -> list[Expected]:
        if self._expected:
            return self._expected
        nudged = Once(partial(self._nudged, CLOSE_CALL_UNITS))
        emulated, nudged_hard = Once(self._emulate_tf32), Once(self._nudged_like_tf32)
        moved = Once(lambda: self._run_reference([Jitter(1), Jitter(-1)]))
        spread = Once(lambda dtype, tf32: Spread(partial(self._strayed, dtype, tf32)))
        ranks = bool(self._decisions & RANKINGS)

        def of_call(call: int, plain: Leaves) -> Expected:
            def exact() -> Leaves:
                up, down = (calls[call] for calls in moved())
                return {name: _nearer(x, up.get(name), down.get(name)) for name, x in plain.items()}

            def close_calls(runs: Callable[[], list[list[Leaves]]]) -> CloseCalls:
                return CloseCalls([calls[call] for calls in runs()], ranks)

            def estimates(tf32: bool, name: str, dtype: str) -> Iterator[np.ndarray]:
                return spread(dtype, tf32).estimates((call, name))

            def under_tf32(tf32: Tf32) -> Expected:
                rounded = emulated(tf32.truncates)[call]
                return Expected(rounded, plain, partial(close_calls, nudged_hard), partial(estimates, True))

            return Expected(
                plain,
                Later(exact) if self.is_lazy else exact(),
                partial(close_calls, nudged),
                partial(estimates, False),
                under_tf32,
                can_jump=bool(self._decisions),
            )

        self._expected = [of_call(*each) for each in enumerate(self._run_reference([STILL])[0])]
        return self._expected

    def _strayed(self, dtype: str, tf32: bool, seed: int, sign: int) -> dict[Hashable, np.ndarray]:
        """How far each element of each call's leaves moves in one shaken run."""
        try:
            (calls,) = self._run_reference([STILL], shaken(self.reference, seed, sign, dtype, tf32))
        except Exception as error:
            raise_if_of_the_machine(error)
            return {}  # such as an index that the move put out of range
        distances: dict[Hashable, np.ndarray] = {}
        for call, (found, expected) in enumerate(zip(calls, self._expected, strict=True)):
            for name, plain in expected.eager.items():
                if held_dtype(plain) in EPSILON and np.shape(found.get(name, [[]])) == np.shape(plain):
                    with np.errstate(invalid="ignore"):
                        distance = abs(as_array(found[name]).astype(float) - plain)
                    distances[call, name] = np.nan_to_num(distance, nan=np.inf, posinf=np.inf)
        return distances

    @cached_property
    def _decisions(self) -> set[str]:
        return decisions(self.reference)

    def _nudged(self, units: float) -> list[list[Leaves]]:
        everything = bool(self._decisions)
        return self._run_reference(
            [Jitter(sign * units, seed, everything) for seed in range(3) for sign in (1, -1)]
        )

    def _emulate_tf32(self, truncate: bool) -> list[Leaves]:
        return self._run_reference([STILL], as_tf32(self.reference, truncate))[0]

    def _nudged_like_tf32(self) -> list[list[Leaves]]:
        """Harder for integers alone: in floats, that would pass for a near tie and excuse a fault."""
        if not DECISIONS & self._decisions:
            return []
        hard: list[list[Leaves]] = [
            [{name: x for name, x in found.items() if np.asarray(x).dtype.kind in "biu"} for found in calls]
            for calls in self._nudged(CLOSE_CALL_UNITS * TF32_UNITS)
        ]
        return [*self._nudged(TF32_UNITS), *hard]

    def _run_reference(self, jitters: Sequence[Jitter], net: Net | None = None) -> list[list[Leaves]]:
        """For each jitter, the leaves of each call."""
        reference = Unoptimised(net or self.reference)

        def run(feed: Feed, jitter: Jitter) -> Leaves:
            try:
                result = reference.run(feed, jitter)
            except Exception as error:
                if jitter is STILL:
                    raise
                raise_if_of_the_machine(error)
                return {}  # such as an index that the move put out of range
            return self.leaves_of([result[name] for name in self.counterparts])

        return [[run(feed, jitter) for feed in self.reference_feeds] for jitter in jitters]

    def run(self, backend: Backend) -> Iterator[Leaves]:
        with tempfile.TemporaryDirectory() as folder:
            path = (
                self.model if isinstance(self.model, Path) else self.model.save(Path(folder) / "model.onnx")
            )
            session = backend.build(str(path), calls=self.feeds)
            for feed in self.feeds:
                yield self.leaves_of(
                    session.run(None, dict(feed)) if hasattr(session, "run") else session(dict(feed))
                )

    def leaves_of(self, outputs: Sequence[Any]) -> dict[str, Any]:
        named = outputs.items() if isinstance(outputs, Mapping) else zip(self.names, outputs, strict=False)
        return {key: leaf for name, output in named for key, leaf in leaves(output, name).items()}


def _nearer(plain: Any, *moved: Any) -> Any:
    """The moved run that strays least. A near tie, which is no measure of rounding, tips in one at most."""
    if not isinstance(plain, np.ndarray) or plain.dtype.kind != "f":
        return plain
    usable = [
        each if np.isfinite(each).all() else np.where(np.isfinite(each), each, plain)
        for each in moved
        if np.shape(each) == plain.shape and each is not None
    ]
    with np.errstate(all="ignore"):
        return min(usable, key=lambda each: np.nansum(abs(each - plain), dtype=float), default=plain)
