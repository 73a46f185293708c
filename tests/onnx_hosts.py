"""Small .onnx files, written node by node."""

from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from firstbad import diagnose

node = helper.make_node
_numbers = count()


def port(name, shape=None, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def write(folder, nodes, inputs, result=TensorProto.FLOAT, functions=(), **weights):
    """Its output is `y`."""
    held = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, [port("y", None, result)], held)
    opsets = [helper.make_opsetid(*each) for each in [("", 18), ("ai.onnx.ml", 3), ("own", 1)]]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)
    onnx.save(model, path := folder / f"{next(_numbers)}.onnx")
    return path


def verdict(*args, **options):
    return diagnose(*args, verdict_only=True, progress=False, **options)
