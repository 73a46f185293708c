"""TF32 on a CPU: an ONNX graph whose matrix products see operands of 10 mantissa bits."""

from dataclasses import replace

import numpy as np
import onnx
from onnx.helper import make_node

from firstbad.onnx_graphs.net import Net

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
