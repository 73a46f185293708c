"""A lossy file as a row of layers, each of which can run as it is or as the float reference has it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from firstbad.search.contracts import Node, inputs_of, module_of, needed
from firstbad.subjects.onnx.conversions import ADDED, ROUNDS, LossyPart, as_type, at_opset, is_float, renamed
from firstbad.subjects.onnx.net import VIEWS, Net, reads_of
from firstbad.subjects.onnx.pairing import PRODUCTS, Pairing
from firstbad.subjects.onnx.unoptimised import Part

FOLLOWERS = {*VIEWS, "Relu", "Clip", "LeakyRelu", "Gelu", "HardSwish", "MaxPool", "BatchNormalization"}
Values = dict[str, Any]  # by the model's names


@dataclass(eq=False)
class Layer:
    is_lossy: bool
    makes: list[str]  # the paired values, by the model's names
    ours: list[Node]
    theirs: list[Node]
    sources: dict[str, str]  # the model's name for each value that the reference's nodes read
    outputs: list[str] = field(default_factory=list)  # those of `makes` that other layers need

    @property
    def main(self) -> Node:
        """The node that the layer is known by."""
        working = [x for x in self.theirs or self.ours if x.op not in ROUNDS and not x.is_view]
        products = [each for each in working if PRODUCTS.fullmatch(each.op)]
        return (products or working[::-1] or self.theirs or self.ours)[0]

    @property
    def module(self) -> str | None:
        if len(products := [x for x in self.theirs if PRODUCTS.fullmatch(x.op)]) > 1:
            return module_of(products)
        named = [x for x in (self.main, *reversed(self.ours)) if x.scope and x.op not in ROUNDS]
        return module_of(named[:1])


class Layers:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.pairs = pairing, pairing.pairs
        self.model, self.reference = pairing.ours.net, pairing.theirs.net
        self._wide = {
            name: pairing.values[self.pairs[name]].dtype for name in pairing.narrow if name in self.pairs
        }
        self.all = list(self._joined(self._steps()))
        read = {name for layer in self.all for name in self._reads(layer)} | {*self.model.outputs}
        for layer in self.all:
            layer.outputs = [name for name in layer.makes if name in read]
        self.all = [layer for layer in self.all if layer.outputs]
        self.lossy = [layer for layer in self.all if layer.is_lossy]
        self.lossy_parts = {x: LossyPart(self.model, x.ours, x.outputs) for x in self.lossy}
        self.float_parts = {
            x: Part(self.reference, x.theirs, list(dict.fromkeys(map(self.pairs.__getitem__, x.outputs))))
            for x in self.all
        }

    def _reads(self, layer: Layer) -> set[str]:
        ours = (name for name in inputs_of(layer.ours) if name in self.pairs)
        return {*ours, *layer.sources.values()} - {*layer.makes}

    def _steps(self) -> list[Layer]:
        """One for each node that makes a paired value, in an order that suits both files."""
        ours, theirs, pairs = self.pairing.ours, self.pairing.theirs, self.pairs
        earlier = {pairs[name]: name for name in self.model.inputs}
        steps = []
        for node in (each for each in ours.nodes if not pairs.keys().isdisjoint(each.makes)):
            makes = [name for name in node.makes if name in pairs]
            nodes = ours.back_to(makes, pairs)
            own = {pairs[name]: name for name in inputs_of(nodes) if name in pairs}
            wanted = [pairs[name] for name in makes]
            floats = theirs.back_to([x for x in wanted if x not in own], earlier)
            read = [*inputs_of(floats), *(x for x in wanted if x in own)]
            sources = {x: own.get(x) or earlier[x] for x in read if x in earlier}
            is_same = len(nodes) == 1 and (
                self.pairing.same.issuperset(makes)
                or ADDED in self._name(node)
                and node.op == "Relu"
                and [x.op for x in floats] == ["Relu"]
            )
            steps.append(Layer(not is_same, makes, nodes, floats, sources))
            earlier = dict(zip(wanted, makes, strict=True)) | earlier
        return self._in_the_references_order(steps)

    def _name(self, node: Node) -> str:
        return self.model.protos[node.index].name

    def _in_the_references_order(self, steps: Sequence[Layer]) -> list[Layer]:
        """A converter shuffles the nodes, and the reference keeps those of one module together."""
        makers = {name: step for step in steps for name in step.makes}
        sorter = TopologicalSorter({x: [makers[y] for y in self._reads(x) if y in makers] for x in steps})
        sorter.prepare()
        ready: list[Layer] = []
        ordered = []
        while sorter.is_active():
            ready += sorter.get_ready()
            ready.remove(first := min(ready, key=lambda step: step.theirs[-1].index if step.theirs else -1))
            ordered.append(first)
            sorter.done(first)
        return ordered

    def _joined(self, steps: Sequence[Layer]) -> Iterator[Layer]:
        last = None
        for step in steps:
            if last and self._belongs_to(step, last):
                last.makes += step.makes
                last.ours = sorted({*last.ours, *step.ours}, key=lambda node: node.index)
                last.theirs = sorted({*last.theirs, *step.theirs}, key=lambda node: node.index)
                last.sources = step.sources | last.sources
                continue
            yield from [last] if last else ()
            last = step
        yield from [last] if last else ()

    def _belongs_to(self, step: Layer, last: Layer) -> bool:
        """A product has its bias and its activation with it, and a norm is one layer however it is spelt."""
        if not last.is_lossy:
            return not step.is_lossy
        activations = {x for x in self._reads(step) if self.pairs[x] in self.pairing.activations}
        if activations.isdisjoint(last.makes) or PRODUCTS.fullmatch(step.main.op):
            return False
        if not step.theirs:
            return all(node.op in ROUNDS for node in step.ours)  # of an output
        if activations <= {*last.makes} and step.main.op in {*FOLLOWERS, "Add"}:
            return True
        return step.is_lossy and bool(step.module) and step.module == last.module

    def run_lossy(self, layer: Layer, values: Values) -> Values:
        part = self.lossy_parts[layer]
        return part.run({name: as_type(values[name], self.pairing.narrow.get(name)) for name in part.inputs})

    def float_feed(self, layer: Layer, values: Values) -> Values:
        names = {name: layer.sources[name] for name in self.float_parts[layer].inputs}
        return {name: as_type(values[ours], self._wide.get(ours)) for name, ours in names.items()}

    def run_float(self, layer: Layer, values: Values) -> Values:
        results = self.float_parts[layer].run(self.float_feed(layer, values))
        return {name: results[self.pairs[name]] for name in layer.outputs}

    def run(
        self, feed: Mapping[str, Any], lossy: Collection[Layer], in_float: Values | None = None
    ) -> Values:
        """With only those layers lossy. Given the values `in_float`, those that stay so are not computed."""
        values = {**feed, **(in_float or {})}
        changed: set[str] = set()
        for layer in self.all:
            if layer in lossy or not in_float or not changed.isdisjoint(layer.sources.values()):
                values |= (self.run_lossy if layer in lossy else self.run_float)(layer, values)
                changed.update(layer.outputs)
        return values

    def mended(self, kept: Collection[Layer]) -> Net:
        """The file with those layers as the reference has them."""
        taken = "".join(name for proto in self.model.protos for name in (*proto.input, *proto.output))
        tag = next(tag for tag in (f".float{'_' * times}" for times in count()) if tag not in taken)
        restored: list[onnx.NodeProto] = []
        weights: dict[str, np.ndarray] = {}
        in_float: dict[str, str] = {}  # a kept layer's results, before they are narrowed for the others
        for number, layer in enumerate(each for each in self.all if each in kept):
            inputs = self.float_parts[layer].inputs
            own = [*inputs, *(name for node in layer.theirs for name in (*node.makes, *node.reads))]
            names = {x: f"{x}{tag}{'' if x in self.reference.weights else number}" for x in own}
            weights |= {names[x]: self.reference.weights[x] for x in own if x in self.reference.weights}
            for name, source in ((each, layer.sources[each]) for each in inputs):
                wide = None if source in in_float else self._wide.get(source)
                restored.append(_handing_on(in_float.get(source, source), names[name], wide))
            for node in layer.theirs:
                restored.append(proto := renamed(self.reference.protos[node.index], names))
                proto.name = f"{proto.name or node.op}{tag}{number}.{node.index}"
            for name in layer.outputs:
                in_float[name] = names[self.pairs[name]]
                restored.append(_handing_on(in_float[name], name, self.pairing.narrow.get(name)))
        # An operation's form depends on the opset, so both sides are brought to the later one.
        version = max(net.opsets.get("", 1) for net in (self.model, self.reference))
        ours = at_opset(self.model, version, f"{tag}.ours")
        theirs = replace(self.reference, protos=restored, weights=weights, inputs={}, outputs=[*in_float])
        theirs = at_opset(theirs, version, f"{tag}.theirs")
        whole = replace(
            ours,
            protos=[*theirs.protos, *(x for x in ours.protos if in_float.keys().isdisjoint(x.output))],
            weights={**ours.weights, **theirs.weights},
            opsets={**theirs.opsets, **ours.opsets},
            ir_version=max(ours.ir_version, theirs.ir_version),
        )
        return _tidied(whole, in_float)

    def names_of(self, layer: Layer) -> list[str]:
        """As a converter takes them, to leave the layer alone."""
        weights, values = self.reference.weights, self.pairing.values
        protos = [
            self.reference.protos[node.index]
            for node in layer.theirs
            if node.makes[0] in self.pairing.activations
            or any(np.ndim(weights.get(x, 0)) > 1 for x in node.reads)
        ]
        names = [each.name or each.output[0] for each in protos if is_float(values[each.output[0]])]
        # ONNX Runtime's dynamic quantiser first turns a Gemm into a MatMul, and goes by that one's name.
        split = [
            f"{x}_MatMul" for x in names if any(self._name(y).startswith(f"{x}_MatMul") for y in layer.ours)
        ]
        return names + split


def _handing_on(source: str, target: str, dtype: np.dtype | None) -> onnx.NodeProto:
    if dtype is None:
        return make_node("Identity", [source], [target], f"{target}{ADDED}")
    return make_node("Cast", [source], [target], f"{target}.cast", to=np_dtype_to_tensor_dtype(dtype))


def _tidied(net: Net, restored: Collection[str]) -> Net:
    """In order, with nothing unused, and without the nodes that were added and change nothing."""
    makers = {name: proto for proto in net.protos for name in proto.output}
    same: dict[str, str] = {}
    for proto in (x for x in net.protos if x.name.endswith(ADDED) and x.output[0] not in net.outputs):
        source = proto.input[0]
        if proto.op_type == "Identity":
            same[proto.output[0]] = source
        elif proto.op_type == "QuantizeLinear" and source not in restored:
            same[proto.output[0]] = makers[source].input[0]
    for name in same:
        while same[name] in same:
            same[name] = same[same[name]]
    protos = [renamed(each, same) for each in net.protos if each.output[0] not in same]
    for proto in protos:
        proto.name = proto.name.replace(ADDED, ".added")
    places = {name: at for at, proto in enumerate(protos) for name in proto.output if name}
    sorter = TopologicalSorter(
        {at: [places[x] for x in reads_of(y) if x in places] for at, y in enumerate(protos)}
    )
    net = replace(net, protos=[protos[at] for at in sorter.static_order()])
    used = needed(net.nodes, net.outputs, always=lambda _: False)
    weights = {name: net.weights[name] for name in (*inputs_of(used), *net.outputs) if name in net.weights}
    return replace(net, protos=[net.protos[node.index] for node in used], weights=weights)
