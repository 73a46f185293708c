"""Run an ONNX graph unoptimised, as it is or with its values moved by a few units in the last place.

ONNX Runtime lacks float64 kernels for many operations, so rounding is measured this other way.
The weights are fed as inputs: nothing is copied or serialised, and one session serves every run.
"""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto
from onnx.helper import make_node

from firstbad.judge.compare import EPSILON
from firstbad.judge.parts import SHAKE, SLACK
from firstbad.search.contracts import Node, inputs_of
from firstbad.subjects.onnx.net import VIEWS, Net, Port, reads_of, subgraphs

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

    def __init__(self, net: Net, threads: int = 0) -> None:
        self._inputs, self._outputs = list(net.inputs), list(net.outputs)
        self._weights = {name: weight for name, weight in net.weights.items() if _can_move(weight)}
        protos, self._factors = _with_factors_on_lookups(net)
        ports = {name: Port.of(array) for name, array in (self._weights | self._factors).items()}
        fixed = {name: weight for name, weight in net.weights.items() if name not in ports}
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, threads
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


class Part:
    """Some nodes of a net, run unoptimised on one thread. It is built for the first values that it gets."""

    def __init__(self, net: Net, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self.net, self.nodes, self.outputs = net, nodes, outputs
        made = {name for node in nodes for name in node.makes}
        outside = dict.fromkeys([*inputs_of(nodes), *(name for name in outputs if name not in made)])
        self.inputs = [name for name in outside if name not in net.weights]
        self._session: Unoptimised | None = None
        self._building = Lock()

    def run(self, feed: Feed) -> dict[str, Any]:
        with self._building:
            if not self._session:
                piece = self.net.piece(self.nodes, self.outputs, [feed])
                ports = {name: replace(port, dims=None) for name, port in piece.inputs.items()}
                self._session = Unoptimised(replace(piece, inputs=ports), threads=1)
        return self._session.run(feed)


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


# TF32 on a CPU: an ONNX graph whose matrix products see operands of 10 mantissa bits.

OPERANDS = {
    "MatMul": 2,
    "Gemm": 2,
    "Einsum": 2,
    "Conv": 2,
    "ConvTranspose": 2,
    "Attention": 3,
    "LSTM": 3,
    "GRU": 3,
}
SPLIT, SHRINK = "tf32 split", "tf32 shrink"
CONSTANTS = {
    SPLIT: np.array(2**13 + 1, np.float32),  # with c = x * SPLIT, c - (c - x) is x rounded (Veltkamp)
    SHRINK: np.array(1 - 0.72 * 2**-11, np.float32),  # what truncating takes off, on average
}


def as_tf32(net: Net, truncate: bool) -> Net:
    """Matrix products round their operands unless `truncate`, and convolutions always truncate."""
    dtypes = {name: port.dtype for name, port in (*net.declared.items(), *net.inputs.items())}
    dtypes |= {name: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in net.weights.items()}
    is_mixed = bool(
        {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE} & {*dtypes.values()}
    )
    protos = []
    for index, original in enumerate(net.protos):
        proto, operands = onnx.NodeProto(), original.input[: OPERANDS.get(original.op_type, 0)]
        proto.CopyFrom(original)
        known = next((dtypes[name] for name in (*operands, *original.output) if name in dtypes), None)
        for at, x in enumerate(
            operands if known == onnx.TensorProto.FLOAT or not (known or is_mixed) else ()
        ):
            shrunk, c, low, short = (f"tf32 {index}.{at} {part}" for part in range(4))
            if truncate or "Conv" in proto.op_type:
                protos.append(make_node("Mul", [x, SHRINK], [x := shrunk]))
            protos += [make_node("Mul", [x, SPLIT], [c]), make_node("Sub", [c, x], [low])]
            protos.append(make_node("Sub", [c, low], [short]))
            proto.input[at] = short
        protos.append(proto)
    return replace(net, protos=protos, weights={**net.weights, **CONSTANTS})


# Rounding errors made on purpose, as nodes in an ONNX graph. `judge/parts.py` says what they are for.

NAMES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
}
# These only move values, and round nothing.
MOVES = {*VIEWS, "Size", "Concat", "Gather", "Slice", "Split", "Where", "Pad", "Tile", "Relu", "MaxPool"}
# Accurate beside 1, and not beside a tiny result. A gate is its input times such a function.
BOUNDED = {"Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Log", "LogSoftmax", "Softplus", "Elu", "Selu", "Acos"}
GATES = {"Gelu", "Mish", "HardSwish", "Swish"}
UNIFORM = 3**0.5  # the bound of a uniform number whose root mean square is 1
FIRST_TO_EQUATE_FLOATS = 11  # of the opsets


def shaken(net: Net, seed: int, sign: int, narrowest: str, tf32: bool) -> Net:
    """`narrowest` is a dtype whose rounding every node may have, whatever its own is."""
    types = _float_types(net)
    large = {name for name, weight in net.weights.items() if weight.size > LARGEST_MOVED}
    moving = (moving_values(net) & types.keys()) - large
    protos: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: float) -> str:
        protos.append(make_node(op, inputs, [f"shake {len(protos)}"], **attributes))  # type: ignore[arg-type]
        return protos[-1].output[0]

    def noise(like: str, dtype: int, size: float) -> str:
        bound, own_seed = size * UNIFORM, float(len(protos) * 8 + seed)
        drawn = add("RandomUniformLike", like, dtype=TensorProto.FLOAT, low=-bound, high=bound, seed=own_seed)
        drawn = add("Cast", drawn, to=dtype)
        return add("Neg" if sign < 0 else "Identity", drawn)

    def share_of(name: str, is_product: bool = False) -> float:
        return max(SHAKE[x] for x in (NAMES[types[name]], narrowest, "float16" * (tf32 and is_product)) if x)

    def operand(name: str, is_product: bool) -> str:
        moved = add("Mul", name, add("Exp", noise(name, types[name], share_of(name, is_product))))
        if is_product or net.opsets.get("", 0) < FIRST_TO_EQUATE_FLOATS:
            return moved
        # The ones of a mask are exact, and `1 - mask` is multiplied by a huge number.
        return add("Where", add("Equal", name, add("Sign", name)), name, moved)

    for original in net.protos:
        proto = onnx.NodeProto()
        proto.CopyFrom(original)
        for at, name in enumerate(() if proto.op_type in MOVES else original.input):
            if name in moving:
                proto.input[at] = operand(name, proto.op_type in OPERANDS)
        protos.append(proto)
        if proto.op_type in BOUNDED | GATES and (result := proto.output[0]) in moving:
            proto.output[0] = bare = f"shake {len(protos)} bare"
            share = share_of(result)
            if proto.op_type in GATES:
                slack = add("Mul", original.input[0], noise(bare, types[result], share / 4))
            else:
                slack = noise(bare, types[result], min(share, SLACK))
            protos.append(make_node("Add", [bare, slack], [result]))
    return replace(net, protos=protos)


def _float_types(net: Net) -> dict[str, int]:
    ports = {**net.inputs, **{name: Port.of(weight) for name, weight in net.weights.items()}}
    graph = onnx.shape_inference.infer_shapes(replace(net, inputs=ports).proto()).graph
    types = {name: port.dtype for name, port in net.declared.items() if not port.is_sequence}
    inferred = (*graph.input, *graph.value_info, *graph.output)
    types |= {each.name: dtype for each in inferred if (dtype := each.type.tensor_type.elem_type)}
    return {name: dtype for name, dtype in types.items() if dtype in NAMES}
