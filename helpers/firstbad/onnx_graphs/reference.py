"""Run an ONNX graph unoptimised, as it is or with its values moved by a few units in the last place.

ONNX Runtime lacks float64 kernels for many operations, so rounding is measured this other way.
The weights are fed as inputs: nothing is copied or serialised, and one session serves every run.
"""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from firstbad.locate.compare import EPSILON
from firstbad.onnx_graphs.net import Net, Port, reads_of, subgraphs

Feed = Mapping[str, np.ndarray]
SMALLEST_WEIGHT = 8  # anything smaller is likely an exponent, a scale or a bound, and must stay as it is
LARGEST_MOVED = 2**16
DECISIONS = {"ArgMax", "ArgMin", "TopK", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Floor", "Round"}
STEPS = re.compile(
    "Ceil|Equal|Hardmax|Mod|NonMax|NonZero|Quantize|QLinear|Shrink|Sign|Threshold|Unique|CastLike"
)
FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}


@dataclass(frozen=True)
class Jitter:
    units: float = 0
    seed: int = 0
    # A large matrix rounds afresh once its other operand moves, so it is left alone unless this is set.
    everything: bool = False

    def of(self, array: np.ndarray) -> np.ndarray:
        """Equal values move alike, so ties stay ties. Whole numbers are exact, and stay."""
        if not (self.units and _can_move(array)):
            return array
        bits = array.view(f"u{array.itemsize}").astype(np.uint32)
        up = (bits * np.uint32(2654435761 + 40503 * 2 * self.seed)) >> np.uint32(31)
        with np.errstate(all="ignore"):
            return np.where(array == np.rint(array), array, array + array * self._steps(up, array.dtype))

    def of_weight(self, weight: np.ndarray) -> np.ndarray:
        if weight.size <= LARGEST_MOVED:
            return self.of(weight)
        return weight * self.factors(weight.shape[1:], weight.dtype) if self.everything else weight

    def factors(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.asarray(1 + self._steps(np.random.default_rng(self.seed).integers(0, 2, shape), dtype))

    def _steps(self, up: np.ndarray, dtype: np.dtype) -> np.ndarray:
        step = dtype.type(self.units * EPSILON[dtype.name])
        return np.where(up, step, -step)


STILL = Jitter()


class Unoptimised:
    """Its threads do not survive a fork, so use it and let it go."""

    def __init__(self, net: Net) -> None:
        self._inputs, self._outputs = list(net.inputs), list(net.outputs)
        self._weights = {name: weight for name, weight in net.weights.items() if _can_move(weight)}
        protos, self._factors = _with_factors_on_lookups(net)
        ports = {name: Port.of(array) for name, array in (self._weights | self._factors).items()}
        fixed = {name: weight for name, weight in net.weights.items() if name not in ports}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False  # or each result would keep the whole arena alive
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with tempfile.TemporaryDirectory() as folder:
            lean = replace(net, protos=protos, weights=fixed, inputs={**net.inputs, **ports})
            path = lean.save(Path(folder) / "reference.onnx")
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(self, feed: Feed, jitter: Jitter = STILL) -> dict[str, Any]:
        given: dict[str, Any] = {
            name: list(map(jitter.of, value)) if isinstance(value := feed[name], list) else jitter.of(value)
            for name in self._inputs
        }
        given |= {name: jitter.factors(ones.shape, ones.dtype) for name, ones in self._factors.items()}
        given |= {name: jitter.of_weight(weight) for name, weight in self._weights.items()}
        return dict(zip(self._outputs, self._session.run(self._outputs, given), strict=True))


def moving_values(net: Net) -> set[str]:
    """Those that rounding can reach. Shapes, and what is computed from them, are exact."""
    moving = {name for name, port in net.inputs.items() if port.dtype in FLOATS}
    moving |= {name for name, weight in net.weights.items() if _can_move(weight)}
    for proto in net.protos:
        if proto.op_type not in ("Shape", "Size") and not moving.isdisjoint(reads_of(proto)):
            moving.update(filter(None, proto.output))
    return moving


def decisions(net: Net) -> set[str]:
    """The operations whose result may jump when a value moves by a rounding error."""
    moving, found = moving_values(net), set()
    for proto in net.protos:
        if moving.isdisjoint(proto.output):
            continue
        to_integer = proto.op_type == "Cast" and onnx.helper.get_node_attr_value(proto, "to") not in FLOATS
        is_opaque = proto.domain not in ("", "ai.onnx") or subgraphs(proto)
        if to_integer or is_opaque or proto.op_type in DECISIONS or STEPS.search(proto.op_type):
            found.add(proto.op_type)
    return found


def _can_move(array: np.ndarray) -> bool:
    return array.dtype.name in ("float16", "float32", "float64") and array.size >= SMALLEST_WEIGHT


def _with_factors_on_lookups(net: Net) -> tuple[list[onnx.NodeProto], dict[str, np.ndarray]]:
    """An embedding has no other operand to move, so the rows that it picks are multiplied by nearly 1."""
    protos, factors = [], {}
    for proto in net.protos:
        table = net.weights.get(proto.input[0]) if proto.op_type == "Gather" else None
        if table is None or not _can_move(table) or table.size <= LARGEST_MOVED:
            protos.append(proto)
            continue
        axis = next((each.i for each in proto.attribute if each.name == "axis"), 0) % table.ndim
        rows, factor = f"rows of {proto.output[0]}", f"factor of {proto.output[0]}"
        factors[factor] = np.ones(table.shape[axis + 1 :], table.dtype)
        protos.append(onnx.helper.make_node("Gather", proto.input, [rows], axis=axis))
        protos.append(onnx.helper.make_node("Mul", [rows, factor], proto.output))
    return protos, factors
