"""An ONNX graph with its weights kept apart, so that a piece of it is cheap to make."""

import ast
import gc
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from firstbad.errors import ONNX_BYTES, ONNX_NODES, SetupError
from firstbad.judge.outcomes import raise_if_of_the_machine, user_line
from firstbad.search.contracts import Node, inputs_of

VIEWS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Expand", "Shape"}
LARGEST_INLINE = 2**16  # bytes
LARGEST_PROTO = 1.9e9
ALIGNMENT = 64
PACKED = ("int2", "uint2", "int4", "uint4", "float4", "float6")  # several to a byte, in a file
Dims = Sequence[int | str | None] | None


@dataclass(frozen=True)
class Port:
    dtype: int  # an onnx.TensorProto type
    dims: Dims
    is_sequence: bool = False

    @classmethod
    def of(cls, array: np.ndarray) -> "Port":
        return cls(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    def value_info(self, name: str) -> onnx.ValueInfoProto:
        if self.is_sequence:
            return onnx.helper.make_tensor_sequence_value_info(name, self.dtype, self.dims)
        return onnx.helper.make_tensor_value_info(name, self.dtype, self.dims)

    @classmethod
    def declared_as(cls, kind: onnx.TypeProto) -> "Port":
        if kind.HasField("sequence_type"):
            return replace(cls.declared_as(kind.sequence_type.elem_type), is_sequence=True)
        dims = [x.dim_value if x.HasField("dim_value") else None for x in kind.tensor_type.shape.dim]
        return cls(kind.tensor_type.elem_type, dims if kind.tensor_type.HasField("shape") else None)


@dataclass(frozen=True)
class Net:
    protos: Sequence[onnx.NodeProto]
    weights: Mapping[str, np.ndarray]  # those in external data are mapped, not read
    inputs: Mapping[str, Port]
    outputs: Sequence[str]
    declared: Mapping[str, Port]  # what the file says of each value
    opsets: Mapping[str, int]
    ir_version: int
    output_types: Mapping[str, int] = field(default_factory=dict)  # TensorRT cannot do without them

    @classmethod
    def load(cls, path: Path, sharing: "Net | None" = None) -> "Net":
        """A weight that `sharing` has too is held once."""
        net = cls._read(path, sharing.weights if sharing else {})
        gc.collect()  # the parsed file is held by cycles, and every fork would keep it
        return net

    @classmethod
    def _read(cls, path: Path, known: Mapping[str, np.ndarray]) -> "Net":
        ONNX_BYTES.check(path.stat().st_size, path.name)
        try:
            parsed = onnx.load(path, format="protobuf", load_external_data=False)
            ONNX_NODES.check(_count_nodes(parsed), path.name)  # first, since the rest takes time for each
            model = ir.serde.deserialize_model(parsed)
            ir.external_data.set_base_dir(model.graph, path.parent)
            if not model.graph.outputs:
                raise ValueError("it has no outputs")
            for step in (
                passes.InlinePass(),
                passes.NameFixPass(),
                passes.TopologicalSortPass(),
                passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
                passes.LiftSubgraphInitializersToMainGraphPass(),
            ):
                model = step(model).model
            weights = {
                name: _array(value.const_value, known.get(name))
                for name, value in model.graph.initializers.items()
            }
        except FileNotFoundError as error:
            lost = Path(error.filename).name
            raise SetupError(f"{path.name} keeps its weights in {lost}, which is not beside it.") from error
        except SetupError:
            raise
        except Exception as error:
            raise_if_of_the_machine(error)
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise SetupError(
                f"{path.name} cannot be read as an ONNX model ({reason}). Export it again."
            ) from error
        graph = model.graph
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        declared = {str(value.name): _port(value) for value in values if value.dtype is not None}
        return cls(
            [ir.serde.serialize_node(node) for node in graph],
            weights,
            {str(value.name): _port(value) for value in graph.inputs if value.name not in weights},
            [str(value.name) for value in graph.outputs],
            declared,
            dict(model.opset_imports),
            model.ir_version,
        )

    @cached_property
    def nodes(self) -> list[Node]:
        return [self._node(index, proto) for index, proto in enumerate(self.protos)]

    def _node(self, index: int, proto: onnx.NodeProto) -> Node:
        metadata = {each.key: each.value for each in proto.metadata_props}
        reads = tuple(dict.fromkeys(reads_of(proto)))
        shapes = [
            self.weights[name].shape if name in self.weights else self.declared.get(name) for name in reads
        ]
        return Node(
            index,
            proto.op_type,
            reads,
            tuple(filter(None, proto.output)),
            scope_of(proto.name, metadata),
            *user_line(metadata.get("pkg.torch.onnx.stack_trace", "")),
            form=repr((proto.op_type, [each.SerializeToString() for each in proto.attribute], shapes)),
            is_view=proto.op_type in VIEWS,
        )

    def piece(
        self, nodes: Sequence[Node], outputs: Sequence[str], feeds: Sequence[Mapping[str, Any]]
    ) -> "Net":
        """Those nodes alone. `feeds` has examples of their inputs, for the types and the sizes that vary."""
        made = {name for node in nodes for name in node.makes}
        outside = [*inputs_of(nodes), *(name for name in outputs if name not in made)]
        weights = {name: self.weights[name] for name in outside if name in self.weights}
        inputs = {
            name: self._port_of(name, [feed[name] for feed in feeds])
            for name in outside
            if name not in weights
        }
        return replace(
            self,
            protos=[self.protos[node.index] for node in nodes],
            weights=weights,
            inputs=inputs,
            outputs=outputs,
        )

    def _port_of(self, name: str, examples: Sequence[np.ndarray]) -> Port:
        if isinstance(examples[0], list):
            dtype = self.declared[name].dtype if name in self.declared else Port.of(examples[0][0]).dtype
            return Port(dtype, None, is_sequence=True)
        declared = self.declared[name].dims if name in self.declared else None
        sizes = zip(*(each.shape for each in examples), strict=False)
        dims = declared or [seen[0] if len(set(seen)) == 1 else None for seen in sizes]
        return Port(onnx.helper.np_dtype_to_tensor_dtype(examples[0].dtype), dims)

    def proto(self) -> onnx.ModelProto:
        """The model without its weights."""
        inputs = [port.value_info(name) for name, port in self.inputs.items()]
        outputs = [
            onnx.helper.make_tensor_value_info(name, self.output_types[name], None)
            if name in self.output_types
            else onnx.ValueInfoProto(name=name)
            for name in self.outputs
        ]
        opsets = [onnx.helper.make_opsetid(*each) for each in self.opsets.items()]
        graph = onnx.helper.make_graph(self.protos, "main", inputs, outputs)
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=max(self.ir_version, 4))

    def save_whole(self, path: Path) -> Path:
        """For the user: with typed outputs, and as one file where protobuf allows."""
        is_large = sum(each.nbytes for each in self.weights.values()) > LARGEST_PROTO
        model = onnx.load(self.save(path), load_external_data=False) if is_large else self.proto()
        if not is_large:
            model.graph.initializer.extend(
                onnx.numpy_helper.from_array(x, k) for k, x in self.weights.items()
            )
        for output in (each for each in model.graph.output if each.name in self.declared):
            output.CopyFrom(self.declared[output.name].value_info(output.name))
        path.write_bytes(model.SerializeToString())
        return path

    def save(self, path: Path) -> Path:
        """Large weights go straight from their memory to a file beside it."""
        model = self.proto()
        with path.with_suffix(".data").open("wb") as data:
            for name, array in self.weights.items():
                is_packed = array.dtype.kind in "OSU" or array.dtype.name.startswith(PACKED)
                if array.nbytes <= LARGEST_INLINE or is_packed:
                    model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
                    continue
                tensor = model.graph.initializer.add(
                    name=name, data_type=Port.of(array).dtype, dims=array.shape
                )
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"offset": data.seek(-data.tell() % ALIGNMENT, 1), "length": array.nbytes}
                for key, value in {"location": Path(data.name).name, **place}.items():
                    tensor.external_data.add(key=key, value=str(value))
                data.write(array.reshape(-1).view(np.uint8).data)
        path.write_bytes(model.SerializeToString())
        return path


def _count_nodes(model: onnx.ModelProto) -> int:
    """As there will be once its functions are inlined."""
    if len(model.graph.node) > ONNX_NODES.most:
        return len(model.graph.node)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def size_of(*key: str) -> int:
        return count(functions[key].node) if key in functions else 1

    def count(protos: Iterable[onnx.NodeProto]) -> int:
        return sum(size_of(each.domain, each.op_type, each.overload) for each in every_node(protos))

    return count(model.graph.node)


def _array(tensor: Any, known: np.ndarray | None) -> np.ndarray:
    if tensor.dtype == ir.DataType.STRING:
        words = [each.decode(errors="replace") for each in tensor.string_data()]
        return np.array(words, object).reshape(tensor.shape.numpy())
    array = np.require(tensor, requirements="A")
    if known is None or isinstance(tensor, ir.ExternalTensor) or known.dtype != array.dtype:
        return array
    return known if np.array_equal(known, array) else array


def _port(value: ir.Value) -> Port:
    dims = (
        None if value.shape is None else [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    )
    return Port(int(value.dtype or 0), dims, isinstance(value.type, ir.SequenceType))


def subgraphs(proto: onnx.NodeProto) -> Iterable[onnx.GraphProto]:
    return [graph for each in proto.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def every_node(protos: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those in the bodies of an If or a Loop."""
    for proto in protos:
        for graph in subgraphs(proto):
            yield from every_node(graph.node)
        yield proto


def reads_of(proto: onnx.NodeProto) -> list[str]:
    """Its inputs, and what the bodies of an If or a Loop take from around it."""
    names = list(filter(None, proto.input))
    for graph in subgraphs(proto):
        local: Collection[str] = {*(each.name for each in (*graph.input, *graph.initializer))}.union(
            *(node.output for node in graph.node)
        )
        inner = [
            *(name for node in graph.node for name in reads_of(node)),
            *(each.name for each in graph.output),
        ]
        names += [name for name in inner if name not in local]
    return names


def scope_of(name: str, metadata: Mapping[str, str]) -> tuple[str, ...]:
    if "pkg.torch.onnx.name_scopes" in metadata:  # the last is the node's own name
        names = map(str, ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"])[:-1])
        return tuple("" if each.startswith("_empty_nn_module_stack") else each for each in names)
    if not re.fullmatch(r"(/[\w.]+)+", name):
        return ()
    # The TorchScript exporter writes /encoder/layer.0/attention/MatMul, and /block/block.0/Relu.
    scope, previous = [""], ""
    for part in name.split("/")[1:-1]:
        own = part.removeprefix(f"{previous}.") if previous else part
        scope.append(f"{scope[-1]}.{own}".lstrip("."))
        previous = part
    return tuple(scope)
