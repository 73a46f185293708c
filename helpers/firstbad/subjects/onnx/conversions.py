"""How a converter makes an ONNX graph lossy: its quantisers and narrow floats, and the graph without them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto
from onnx.helper import make_node

from firstbad.search.contracts import Node, inputs_of
from firstbad.subjects.onnx.net import Net, Port, every_node
from firstbad.subjects.onnx.unoptimised import Feed, Part

NARROW: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
ROUNDS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Cast"}
FEW_BITS = re.compile("MatMulNBits|MatMulBnb4|GatherBlockQuantized")
DYNAMIC = re.compile("DynamicQuantize.*")
IN_INTEGERS = re.compile("QLinear.*|QGemm")  # these quantise their own results
INTEGER_PRODUCTS = re.compile(
    "MatMulInteger.*|DynamicQuantize(MatMul|LSTM)|QLinear(Conv|MatMul)|QGemm|QAttention"
)
ADDED = " (added)"  # ends the name of a node that `spelt_out` puts in


def conversions_in(net: Net) -> set[str]:
    protos = list(every_node(net.protos))
    dtypes = {weight.dtype.name for weight in net.weights.values() if weight.size > 1}
    dtypes |= {NARROW.get(port.dtype, "") for port in net.inputs.values()}
    dtypes |= {NARROW.get(attribute(each, "to"), "") for each in protos if each.op_type == "Cast"}
    ops = {each.op_type for each in protos}
    found = dtypes & {*NARROW.values()}
    found |= {f"{attribute(x, 'bits', 4)}-bit weights" for x in protos if FEW_BITS.fullmatch(x.op_type)}
    if dtypes & {"int4", "uint4"}:
        found.add("4-bit weights")
    if any(map(DYNAMIC.fullmatch, ops)):
        found.add("dynamic int8")
    if "QuantizeLinear" in ops:
        found.add("static quantisation")
    if not found and ("DequantizeLinear" in ops or any(_casts_a_weight(x, net) for x in protos)):
        found.add("8-bit weights")
    return found


def added_conversions(net: Net, reference: Net) -> list[str]:
    """Those that make it coarser than a reference, which may have some layers converted itself."""

    def narrow_weights(each: Net) -> int:
        return sum(x.size for x in each.weights.values() if x.itemsize <= 2 and x.dtype.kind != "b")

    ours, theirs = conversions_in(net), conversions_in(reference)
    return sorted(ours - theirs or (ours if narrow_weights(net) > 1.01 * narrow_weights(reference) else ()))


def _casts_a_weight(proto: onnx.NodeProto, net: Net) -> bool:
    weight = net.weights.get(proto.input[0]) if proto.op_type == "Cast" else None
    return weight is not None and weight.ndim > 1 and weight.itemsize == 1 and weight.dtype.kind != "b"


def attribute(proto: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(x) for x in proto.attribute if x.name == name), default)


@dataclass(frozen=True)
class Grid:
    """The values that a quantiser with one fixed scale can hold."""

    step: float
    low: float
    high: float

    @classmethod
    def of(cls, proto: onnx.NodeProto, net: Net) -> "Grid | None":
        if proto.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        scale, zero = (net.weights.get(name) for name in [*proto.input, ""][1:3])
        zero = np.zeros((), np.uint8) if zero is None else zero
        if scale is None or scale.size > 1 or "int" not in zero.dtype.name:
            return None
        limits, step, middle = ml_dtypes.iinfo(zero.dtype), float(scale.item()), int(zero.item())
        return cls(step, (limits.min - middle) * step, (limits.max - middle) * step)

    def round(self, values: np.ndarray) -> np.ndarray:
        return (np.rint(values.clip(self.low, self.high) / (self.step or 1)) * self.step).astype(values.dtype)


def spelt_out(net: Net, has_clips: bool) -> Net:
    """The same function, with a float value after each integer kernel, and with each ReLU put back.

    A converter drops a ReLU before a quantiser whose range starts at zero.
    """
    protos: list[onnx.NodeProto] = []
    weights, makers = dict(net.weights), {name: x.op_type for x in net.protos for name in x.output}
    grids = {x.input[0]: Grid.of(x, net) for x in net.protos if x.op_type == "QuantizeLinear"}
    for original in net.protos:
        result = original.output[0]
        grid, bare = grids.get(result), f"{result} before"
        if IN_INTEGERS.fullmatch(original.op_type) and (scale := _scale_of_the_result(original)):
            added = [
                make_node("DequantizeLinear", [bare, *scale], [f"{result} as float"], f"{result} to{ADDED}"),
                make_node("QuantizeLinear", [f"{result} as float", *scale], [result], f"{result}{ADDED}"),
            ]
        elif grid and grid.low == 0 and makers[result] in ("Conv", "Gemm", "MatMul", "Add", "ConvTranspose"):
            bounds = {f"{result} {at}": x for at, x in enumerate((0, grid.high) if has_clips else ())}
            like = next(
                weights[x.input[1]] for x in net.protos if x.input[:1] == [result] and Grid.of(x, net)
            )
            weights |= {name: np.array(x, like.dtype) for name, x in bounds.items()}
            added = [make_node("Clip" if bounds else "Relu", [bare, *bounds], [result], f"{result}{ADDED}")]
        else:
            protos.append(original)
            continue
        protos += [renamed(original, {result: bare}), *added]
    return replace(net, protos=protos, weights=weights)


def _scale_of_the_result(proto: onnx.NodeProto) -> list[str]:
    start = {"QLinearConv": 6, "QGemm": 7, "QLinearConcat": 0}.get(proto.op_type, len(proto.input) - 2)
    return list(filter(None, proto.input[start : start + 2]))


def renamed(proto: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(proto)
    for each in every_node([copy]):
        each.input[:] = [names.get(name, name) for name in each.input]
        each.output[:] = [names.get(name, name) for name in each.output]
    return copy


def at_opset(net: Net, version: int, tag: str) -> Net:
    """`tag` starts the name of each value that this adds."""
    if net.opsets.get("", version) == version:
        return net
    known = {name for node in net.nodes for name in (*node.reads, *node.makes)}
    ports = {name: Port.of(net.weights[name]) for name in known if name in net.weights}
    outside = {name: Port(TensorProto.FLOAT, None) for name in inputs_of(net.nodes)} | {**net.inputs} | ports
    graph = onnx.version_converter.convert_version(replace(net, inputs=outside).proto(), version).graph
    added = {x: f"{tag}{x}" for y in graph.node for x in (*y.input, *y.output) if x and x not in known}
    weights = {added.get(x.name, x.name): onnx.numpy_helper.to_array(x) for x in graph.initializer}
    protos, opsets = [renamed(each, added) for each in graph.node], {**net.opsets, "": version}
    return replace(net, protos=protos, weights={**net.weights, **weights}, opsets=opsets)


def alone(net: Net, nodes: Sequence[Node]) -> Net:
    weights = {name: net.weights[name] for node in nodes for name in node.reads if name in net.weights}
    return replace(net, protos=[net.protos[node.index] for node in nodes], weights=weights, declared={})


def narrow_types(net: Net, values: Iterable[Any] = ()) -> set[str]:
    names = {getattr(each, "dtype", np.dtype(bool)).name for each in (*net.weights.values(), *values)}
    names |= {NARROW.get(attribute(each, "to"), "") for each in net.protos if each.op_type == "Cast"}
    return names & {*NARROW.values()}


def widened(net: Net) -> Net:
    """It computes in float32, on the weights that it has."""
    protos = [renamed(each, {}) for each in net.protos]
    for each in (x for proto in every_node(protos) for x in proto.attribute):
        if each.name == "to" and each.i in NARROW:
            each.i = TensorProto.FLOAT
        elif each.HasField("t") and each.t.data_type in NARROW:
            each.t.CopyFrom(onnx.numpy_helper.from_array(as_wide(onnx.numpy_helper.to_array(each.t))))
    return replace(net, protos=protos, weights={name: as_wide(x) for name, x in net.weights.items()})


def as_wide(value: Any) -> Any:
    is_narrow = isinstance(value, np.ndarray) and value.dtype.name in NARROW.values()
    return value.astype(np.float32) if is_narrow else value


def without_quantisers(net: Net) -> Net:
    """Each value that is quantised, and dequantised by the same scale, is handed on as it is."""

    def scale_of(proto: onnx.NodeProto) -> list[Any]:
        return [net.weights[name].tolist() if name in net.weights else name for name in proto.input[1:]]

    quantisers = {x.output[0]: x for x in net.protos if x.op_type == "QuantizeLinear"}
    protos = []
    for proto in net.protos:
        first = quantisers.get(proto.input[0]) if proto.op_type == "DequantizeLinear" else None
        if first and scale_of(first) == scale_of(proto):
            proto = make_node("Identity", first.input[:1], proto.output)
        protos.append(proto)
    return replace(net, protos=protos)


def unsigned(net: Net) -> Net:
    """The same numbers in uint8. On a CPU without VNNI, integer kernels saturate on signed weights."""
    weights = dict(net.weights)
    for proto in (each for each in net.protos if INTEGER_PRODUCTS.fullmatch(each.op_type)):
        signed = [name for name in proto.input if name in weights and net.weights[name].dtype == np.int8]
        has_signed_inputs = IN_INTEGERS.fullmatch(proto.op_type) and proto.input[2] in signed
        if len(signed) > 1 and not has_signed_inputs:  # the weights, and their zero point
            weights |= {name: (net.weights[name].astype(np.int16) + 128).astype(np.uint8) for name in signed}
    return replace(net, weights=weights) if any(weights[x] is not y for x, y in net.weights.items()) else net


class LossyPart:
    """As `Part`. ONNX Runtime has few kernels for bfloat16, so there only the results are rounded."""

    def __init__(self, net: Net, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self.net = alone(net, nodes)
        self._part = Part(self.net, self.net.nodes, outputs)
        self.inputs, self._outputs = self._part.inputs, outputs

    def prepare(self) -> None:
        """For many runs: dequantise its weights once."""
        weights, rest = dict(self.net.weights), []
        for node in self.net.nodes:
            is_of_a_weight = node.op.endswith("uantizeLinear") and all(x in weights for x in node.reads)
            if is_of_a_weight and not narrow_types(self.net) and weights[node.reads[0]].dtype.kind in "fiu":
                with suppress(Exception):  # NumPy has no 4-bit integers to take a result in
                    weights |= Part(replace(self.net, weights=weights), [node], node.makes).run({})
            rest += [] if node.makes[0] in weights else [node]
        self._part = Part(replace(self.net, weights=weights), rest, self._outputs)

    def run(self, feed: Feed) -> dict[str, Any]:
        if "bfloat16" not in narrow_types(self.net, feed.values()):
            return self._part.run(feed)
        wide = widened(self.net)
        results = Part(wide, wide.nodes, self._outputs).run({name: as_wide(x) for name, x in feed.items()})
        to_float = {x.output[0] for x in self.net.protos if attribute(x, "to") == TensorProto.FLOAT}
        return {
            name: x.astype(ml_dtypes.bfloat16) if is_float(x) and name not in to_float else x
            for name, x in results.items()
        }


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.kind == "f" or value.dtype.name == "bfloat16")


def as_type(value: Any, dtype: np.dtype | None) -> Any:
    with np.errstate(over="ignore"):
        return value if dtype is None else value.astype(dtype, copy=False)
