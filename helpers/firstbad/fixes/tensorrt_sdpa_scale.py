"""Put all of attention's scale on one side of its matrix product, in an ONNX graph (TensorRT#4333)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from firstbad.errors import SetupError, unknown

SIDES = ("query", "key")


class Factor(NamedTuple):
    """One input of a Mul node."""

    mul: ir.Node
    at: int

    @property
    def value(self) -> ir.Value:
        return self.mul.inputs[self.at]  # type: ignore[return-value]

    def set_to(self, number: float) -> None:
        assert self.value.dtype and self.mul.graph
        name, dtype = f"{self.mul.outputs[0].name}_factor", self.value.dtype
        while name in self.mul.graph.initializers:
            name += "_"
        constant = ir.val(name, dtype, [], const_value=ir.tensor(np.array(number, dtype.numpy())))
        self.mul.graph.register_initializer(constant)
        self.mul.replace_input_with(self.at, constant)


def load(model: onnx.ModelProto) -> ir.Model:
    """A copy to edit, which knows the shapes of its values."""
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, data_prop=True))


def scale_factors(model: ir.Model) -> Iterator[dict[str, Factor]]:
    """For each matrix product whose two operands are each scaled by one number: those two factors."""
    for node in list(model.graph):
        factors = [_factor(each) for each in node.inputs] if node.op_type == "MatMul" else [None]
        if all(factors):
            yield dict(zip(SIDES, factors, strict=True))  # type: ignore[arg-type]


def _factor(operand: ir.Value | None) -> Factor | None:
    mul = operand.producer() if operand else None
    if not (operand and mul and mul.op_type == "Mul") or len(operand.uses()) > 1 or operand.is_graph_output():
        return None
    shapes = [each.shape if each else None for each in mul.inputs]
    scalars = [at for at, shape in enumerate(shapes) if shape is not None and list(shape) in ([], [1])]
    return Factor(mul, scalars[-1]) if scalars else None


def fold_attention_scale(model: onnx.ModelProto, onto: str = "query") -> onnx.ModelProto:
    """A copy with the whole scale on the "query" or the "key" side, and 1 on the other."""
    if onto not in SIDES:
        raise unknown("side", onto, SIDES)
    folded = load(model)
    pairs = list(scale_factors(folded))
    if not pairs:
        raise SetupError("No attention in this graph has its scale in two factors. Export at opset 17 or 18.")
    for pair in pairs:
        kept, (other,) = pair.pop(onto), pair.values()
        constants = [ir.convenience.get_const_tensor(each.value) for each in (kept, other)]
        if constants[0] is not None and constants[1] is not None:
            kept.set_to(constants[0].numpy().item() * constants[1].numpy().item())
        else:  # the exporter works the scale out from the head size, as the model runs
            product = ir.node("Mul", [kept.value, other.value])
            product.outputs[0].name = f"{kept.mul.outputs[0].name}_scale"
            folded.graph.append(product)
            kept.mul.replace_input_with(kept.at, product.outputs[0])
        other.set_to(1)
    folded.graph.sort()
    return ir.to_proto(folded)
