"""Rounding errors made on purpose, as nodes in an ONNX graph. `locate/parts.py` says what they are for."""

from dataclasses import replace

import onnx
from onnx import TensorProto
from onnx.helper import make_node

from firstbad.locate.parts import SHAKE, SLACK
from firstbad.onnx_graphs.net import VIEWS, Net, Port
from firstbad.onnx_graphs.reference import LARGEST_MOVED, moving_values
from firstbad.onnx_graphs.tf32 import OPERANDS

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
