"""Changes to an ONNX graph that steer TensorRT around a fault."""

import ast
import tempfile
from typing import Any

import onnx_ir as ir


def made_in(graph: Any, modules: list[str]) -> list[str]:
    """The tensors that those modules compute in their own code."""
    scopes = {
        node: ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")) for node in graph
    }
    inside = [node for node, scope in scopes.items() if len(scope) > 1 and scope[-2] in modules]
    return [x.name for node in inside for x in node.outputs if x.dtype and x.dtype.is_floating_point()]


def compute_in_float32(graph: Any, tensors: list[str]) -> None:
    """Cast around the nodes that make those tensors. Between two such nodes, nothing is cast."""

    def cast(value: Any, dtype: Any) -> Any:
        graph.append(node := ir.node("Cast", [value], {"to": int(dtype)}))
        node.outputs[0].name, node.outputs[0].dtype = f"{value.name}_as_{dtype}_{len(graph)}", dtype
        return node.outputs[0]

    narrow = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    wide: dict[Any, Any] = {}
    for node in [node for node in graph if any(x.name in tensors for x in node.outputs)]:
        if node.op_type.startswith("Cast") or not any(x and x.dtype in narrow for x in node.inputs):
            continue
        for at, value in enumerate(node.inputs):
            if value and value.dtype in narrow:
                node.replace_input_with(at, wide.get(value) or cast(value, ir.DataType.FLOAT))
        for value in [x for x in node.outputs if x.dtype in narrow]:
            uses, back = list(value.uses()), cast(value, value.dtype)
            value.name, back.name = f"{value.name}_wide", value.name
            value.type, back.shape, wide[back] = ir.TensorType(ir.DataType.FLOAT), value.shape, value
            for reader, at in uses:
                reader.replace_input_with(at, back)
            graph.outputs[:] = [back if each is value else each for each in graph.outputs]
    graph.sort()


def with_float32(path: str, tensors: list[str]) -> str:
    """The path of a copy of that file, in which those tensors are computed in float32."""
    model, copy = ir.load(path), f"{tempfile.mkdtemp()}/model.onnx"
    compute_in_float32(model.graph, tensors)
    ir.save(model, copy, external_data="weights")
    return copy
