"""An ONNX graph as the Python that makes it, without the user's names, notes or data."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from firstbad.search.stand_ins import LONGEST_LIST, is_plain, number_source
from firstbad.subjects.onnx.net import Net, Port, every_node

# The attributes that choose how an operation works, where others hold a vocabulary or a pattern.
CHOICES = re.compile(
    r"\w*modes?|auto_pad|direction|equation|reduction|approximate|activation(s|_type)?|post_transform|kernel_type"
    r"|norm|aggregate_function|cast_to|map_form|case_change_action|locale|\w*(policy|layout|format)"
)
TREE_SHAPES = re.compile(r"\w*(tree|node|feature|class_|target_?)ids|tree_roots|nodes_(missing\w*|\w*leafs)")
DATA = re.compile(
    r"value\w*|keys_\w*|default_\w*|pool_\w*|cats_\w*|classlabels_\w*|\w*vocabulary|\w*_value\w*"
)
# The operations whose integer inputs after the first are shapes, axes or counts.
SHAPING = re.compile(
    r"Reshape|Expand|Slice|Split\w*|Tile|Pad|Resize|TopK|(Uns|S)queeze|Reduce\w+|CumSum|Trilu|Col2Im|OneHot"
)
type_name = onnx.TensorProto.DataType.Name


class Speller:
    """`hold(array)` gives an expression for an attribute's data, which the repro seeds like a weight."""

    def __init__(self, hold: Callable[[np.ndarray], str], renames: bool) -> None:
        self._hold, self._renames = hold, renames
        self._names: dict[str, str] = {}

    def name(self, name: str) -> str:
        """Exporters put the paths of modules and files in names, so only short identifiers are kept."""
        if not self._renames or re.fullmatch(r"|(?!tensor\d+$)[A-Za-z_]{1,24}(\d{0,3}|_\d{1,3})", name):
            return name
        return self._names.setdefault(name, f"tensor{len(self._names)}")

    def graph(self, net: Net, weights: Mapping[str, str]) -> dict[str, Any]:
        typed = {name: Port(dtype, None) for name, dtype in net.output_types.items()}
        return {
            "nodes": list(map(self.node, net.protos)),
            "inputs": [self._port(name, port) for name, port in net.inputs.items()],
            "outputs": [self._port(name, typed.get(name)) for name in net.outputs],
            "weights": {self.name(name): self.name(key) for name, key in weights.items()},
        }

    def node(self, proto: onnx.NodeProto) -> str:
        attributes = {each.name: self._attribute(each) for each in proto.attribute}
        settings = [
            f"{name}={text}" if name.isidentifier() else f"**{{{name!r}: {text}}}"
            for name, text in attributes.items()
        ]
        if proto.domain:
            settings.append(f"domain={proto.domain!r}")
        wiring = (proto.op_type, list(map(self.name, proto.input)), list(map(self.name, proto.output)))
        return f"helper.make_node({', '.join([*map(repr, wiring), *settings])})"

    def _port(self, name: str, port: Port | None) -> str:
        if port is None or not port.dtype:
            return f"onnx.ValueInfoProto(name={self.name(name)!r})"
        dims = port.dims and [self.name(dim) if isinstance(dim, str) else dim for dim in port.dims]
        kind = "tensor_sequence" if port.is_sequence else "tensor"
        return (
            f"helper.make_{kind}_value_info({self.name(name)!r}, TensorProto.{type_name(port.dtype)}, {dims})"
        )

    def _attribute(self, attribute: onnx.AttributeProto) -> str:
        name, value = attribute.name, onnx.helper.get_attribute_value(attribute)
        match value:
            case onnx.GraphProto():
                return self._body(value)
            case onnx.SparseTensorProto():
                values = self._hold(onnx.numpy_helper.to_array(value.values))
                places = f"np.arange({value.values.dims[0]})"
                parts = ", ".join(f"numpy_helper.from_array({each})" for each in (values, places))
                return f"helper.make_sparse_tensor({parts}, {list(value.dims)})"
            case onnx.TypeProto():
                return f"{self._port('', Port.declared_as(value))}.type"
            case onnx.TensorProto():
                array = onnx.numpy_helper.to_array(value)
                is_public = is_setting(array) or bool(CHOICES.fullmatch(name))
                return f"numpy_helper.from_array({exact_source(array) if is_public else self._hold(array)})"
        items = value if isinstance(value, list) else [value]
        if items and isinstance(items[0], bytes):
            array = np.array([each.decode(errors="replace") for each in items], object)
            is_public = bool(CHOICES.fullmatch(name)) or not any(item.isalnum() for item in "".join(array))
        else:
            array = np.array(items, np.float32 if items and isinstance(items[0], float) else np.int64)
            is_public = is_setting(array) or (
                array.dtype == np.int64
                and bool(
                    TREE_SHAPES.fullmatch(name)
                    or (array.size <= 2 * LONGEST_LIST and not DATA.fullmatch(name))
                )
            )
        array = array if isinstance(value, list) else array.reshape(())
        return _listed(array) if is_public else f"{self._hold(array)}.tolist()"

    def _body(self, graph: onnx.GraphProto) -> str:
        """Its weights were lifted into the main graph when the file was read."""
        nodes = ", ".join(map(self.node, graph.node))
        inputs, outputs = (
            ", ".join(self._port(each.name, Port.declared_as(each.type)) for each in ports)
            for ports in (graph.input, graph.output)
        )
        return f"helper.make_graph([{nodes}], 'body', [{inputs}], [{outputs}])"


def is_setting(array: np.ndarray, sizes: Sequence[int] = ()) -> bool:
    """Shapes, axes, exponents and epsilons are part of the code. A learned number is not so round."""
    if array.size > LONGEST_LIST or array.ndim > 1 or array.dtype.kind not in "biuf":
        return False
    return all(is_plain(number, sizes) for number in array.reshape(-1))


def shapes_read_by(net: Net) -> set[str]:
    """The values that the graph uses as shapes, axes or counts, and those that it joins into one."""
    names: set[str] = set()
    for proto in reversed(list(every_node(net.protos))):
        passes_on = proto.op_type in ("Concat", "Unsqueeze", "Identity") and names.intersection(proto.output)
        if passes_on or proto.op_type == "ConstantOfShape":
            names.update(proto.input)
        elif SHAPING.fullmatch(proto.op_type):
            names.update(proto.input[1:2] if proto.op_type == "Pad" else proto.input[1:])
    return names


def exact_source(array: np.ndarray) -> str:
    return f'np.array({_listed(array)}, "{array.dtype.name}")'


def _listed(array: np.ndarray) -> str:
    if array.dtype.kind != "f":
        return repr(array.tolist())
    numbers = [number_source(float(str(each))) for each in array.reshape(-1)]
    return f"[{', '.join(numbers)}]" if array.ndim else numbers[0]
