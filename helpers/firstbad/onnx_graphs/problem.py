"""An ONNX model with its inputs, judged against a reference that runs unoptimised.

ONNX Runtime lacks float64 kernels for many operations, so rounding is measured another way: the reference
runs again with its inputs and weights moved by one unit in the last place.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from firstbad.locate.backend import Backend
from firstbad.locate.compare import EPSILON
from firstbad.locate.expected import Expected, Leaves
from firstbad.locate.leaves import leaves
from firstbad.onnx_graphs.net import Net
from firstbad.onnx_graphs.tf32 import as_tf32

Feed = Mapping[str, np.ndarray]
SMALLEST_WEIGHT = 8  # anything smaller is likely an exponent, a scale or a bound, and must stay as it is
TF32_UNITS = 2**11  # of float32's last place, in its typical rounding error
DECISIONS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Floor", "Round"}
CLOSE_CALL_UNITS = 4


def run_unoptimised(net: Net, feeds: Sequence[Feed]) -> list[list[Any]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        path = net.save(Path(folder) / "reference.onnx")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return [session.run(list(net.outputs), {name: feed[name] for name in net.inputs}) for feed in feeds]


def jittered(array: np.ndarray, seed: int, units: float) -> np.ndarray:
    """Equal values move alike, so ties stay ties. Whole numbers are exact, and stay."""
    if array.dtype.name not in ("float16", "float32", "float64") or array.size < SMALLEST_WEIGHT:
        return array
    bits = array.view(f"u{array.itemsize}").astype(np.uint32)
    up = (bits * np.uint32(2654435761 + 40503 * 2 * seed)) >> np.uint32(31)
    step = array.dtype.type(units * EPSILON[array.dtype.name])
    with np.errstate(all="ignore"):
        return np.where(array == np.rint(array), array, array + array * np.where(up, step, -step))


@dataclass
class OnnxProblem:
    model: Net | Path
    feeds: Sequence[Feed]
    names: Sequence[str]  # of the model's outputs
    reference: Net
    reference_feeds: Sequence[Feed]
    counterparts: Sequence[str]  # the reference's name for each output
    remarks: list[str] = field(default_factory=list)
    _expected: list[Expected] = field(default_factory=list)

    def expected(self) -> list[Expected]:
        if not self._expected:
            nudged = cache(partial(self._nudged, CLOSE_CALL_UNITS))
            emulated, shaken = cache(self._emulate_tf32), cache(self._shaken_like_tf32)

            def of_call(runs: Callable[[], list[list[Leaves]]], call: int) -> Callable[[], list[Leaves]]:
                return lambda: [calls[call] for calls in runs()]

            def under_tf32(call: int, truncate: bool) -> Expected:
                return Expected(emulated(truncate)[call], self._expected[call].eager, of_call(shaken, call))

            runs = zip(
                self._run_reference(), self._run_reference(0, 1), self._run_reference(0, -1), strict=True
            )
            for call, (plain, up, down) in enumerate(runs):
                exact = {name: _nearer(plain[name], up.get(name), down.get(name)) for name in plain}
                self._expected.append(
                    Expected(plain, exact, of_call(nudged, call), partial(under_tf32, call))
                )
        return self._expected

    def _nudged(self, units: float) -> list[list[Leaves]]:
        return [self._run_reference(seed, sign * units) for seed in range(3) for sign in (1, -1)]

    def _emulate_tf32(self, truncate: bool) -> list[Leaves]:
        return self._run_reference(net=as_tf32(self.reference, truncate))

    def _shaken_like_tf32(self) -> list[list[Leaves]]:
        """Harder for integers alone: in floats, that would pass for a near tie and excuse a fault."""
        if not any(proto.op_type in DECISIONS for proto in self.reference.protos):
            return []
        hard: list[list[Leaves]] = [
            [{name: x for name, x in found.items() if np.asarray(x).dtype.kind in "biu"} for found in calls]
            for calls in self._nudged(CLOSE_CALL_UNITS * TF32_UNITS)
        ]
        return [*self._nudged(TF32_UNITS), *hard]

    def _run_reference(self, seed: int = 0, units: float = 0, net: Net | None = None) -> list[Leaves]:
        net, feeds = net or self.reference, self.reference_feeds
        if units:
            net = replace(
                net, weights={name: jittered(np.asarray(x), seed, units) for name, x in net.weights.items()}
            )
            feeds = [{name: jittered(x, seed, units) for name, x in feed.items()} for feed in feeds]
        try:
            results = [dict(zip(net.outputs, values, strict=True)) for values in run_unoptimised(net, feeds)]
        except Exception:
            if not units:
                raise
            return [{} for _ in feeds]
        return [self._leaves([result[name] for name in self.counterparts]) for result in results]

    def run(self, backend: Backend) -> Iterator[Leaves]:
        with tempfile.TemporaryDirectory() as folder:
            path = (
                self.model if isinstance(self.model, Path) else self.model.save(Path(folder) / "model.onnx")
            )
            session = backend.build(str(path), calls=self.feeds)
            for feed in self.feeds:
                yield self._leaves(
                    session.run(None, dict(feed)) if hasattr(session, "run") else session(dict(feed))
                )

    def _leaves(self, outputs: Sequence[Any]) -> dict[str, Any]:
        named = outputs.items() if isinstance(outputs, Mapping) else zip(self.names, outputs, strict=False)
        return {key: leaf for name, output in named for key, leaf in leaves(output, name).items()}


def _nearer(plain: Any, *moved: Any) -> Any:
    """The moved run that strays least. A near tie, which is no measure of rounding, tips in one at most."""
    if not isinstance(plain, np.ndarray) or plain.dtype.kind != "f":
        return plain
    usable = [
        np.where(np.isfinite(each), each, plain)
        for each in moved
        if np.shape(each) == plain.shape and each is not None
    ]
    with np.errstate(all="ignore"):
        return min(usable, key=lambda each: np.nansum(abs(each.astype(float) - plain)), default=plain)
