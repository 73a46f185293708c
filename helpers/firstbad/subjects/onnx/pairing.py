"""Which value of a reference file answers to which value of the model. Names and order may differ.

The model's nodes are taken in turn. One that the reference has too, on paired inputs, is paired at once. Any
other is run on the reference's own values, so that no earlier error blurs it, and is paired by its result.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from firstbad.judge.loss import distance
from firstbad.judge.outcomes import raise_if_of_the_machine
from firstbad.search.contracts import Node, needed
from firstbad.subjects.onnx.conversions import ROUNDS, LossyPart, as_type, is_float
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.unoptimised import Feed, Part, moving_values

PRODUCTS = re.compile(r".*(MatMul|Gemm|Conv(?!ert)|Einsum|Attention|LSTM|GRU|RNN).*")
SIZES = ("Shape", "Size")
EXACT, NEAR = 1e-5, 0.3  # relative errors. A pair that is not near needs the next pair to vouch for it
AS_GOOD = 1.3  # times the least error
STEPS_AHEAD = 6
FARTHEST = 120  # nodes of the reference that one step of the model may stand for


def pair_ports(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    return dict(zip(ours, ours if set(ours) <= set(theirs) else theirs, strict=False))


class Wires:
    """What is known of one net before it runs."""

    def __init__(self, net: Net) -> None:
        self.net, self.nodes = net, needed(net.nodes, net.outputs, always=lambda _: False)
        self.makers = {name: node for node in self.nodes for name in node.makes}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.of_the_inputs = set(net.inputs)  # the values that depend on more than their shapes
        for node in (each for each in self.nodes if each.op not in SIZES):
            for name in node.reads:
                self.readers[name].append(node)
            if not self.of_the_inputs.isdisjoint(node.reads):
                self.of_the_inputs.update(node.makes)

    def next_kinds(self, value: str) -> set[str]:
        """What is done to it next, in words that a conversion does not change."""
        kinds = {"output"} if value in self.net.outputs else set()
        for node in self.readers[value]:
            if node.op in ROUNDS or node.op == "Identity":
                kinds |= self.next_kinds(node.makes[0])
            elif PRODUCTS.fullmatch(node.op):
                kinds.add("product")
            else:
                op = node.op.removeprefix("QLinear").replace("Clip", "Relu")
                kinds.add(f"{op} of {sum(name in self.of_the_inputs for name in node.reads)}")
        return kinds

    def back_to(self, values: Sequence[str], known: Collection[str]) -> list[Node]:
        """The nodes that make those values from the `known` ones."""
        found: dict[Node, None] = {}
        pending = [self.makers[name] for name in values if name in self.makers]
        while pending:
            if (node := pending.pop()) not in found:
                found[node] = None
                pending += [self.makers[x] for x in node.reads if x in self.makers and x not in known]
        return sorted(found, key=lambda node: node.index)


class Pairing:
    def __init__(self, model: Net, reference: Net, feed: Feed) -> None:
        """`feed` is one call of the reference."""
        self.ours, self.theirs, self._feed = Wires(model), Wires(reference), feed
        self.pairs = pair_ports(list(model.inputs), list(reference.inputs))
        self.same = set(self.pairs)  # made by the same node on both sides, in the same dtype
        self.narrow: dict[str, np.dtype] = {}  # the model's dtype, where the reference has another
        self.activations = moving_values(reference) & self.theirs.of_the_inputs
        self._unpaired: dict[str, Any] = {}
        self._errors: dict[str, float] = {}
        self._twins: dict[Hashable, list[Node]] = defaultdict(list)
        self._first: dict[str, str] = {}  # of the reference's values that are made in the same way
        for node in self.theirs.nodes:
            twins = self._twins[self._key(reference, node, self._first)]
            twin = next((each for each in twins if self._same_weights(reference, node, each)), None)
            self._first |= dict(zip(node.makes, (twin or node).makes, strict=True))
            twins.append(node)

    def run(self, input_types: Mapping[str, np.dtype]) -> "Pairing":
        self.narrow |= {k: x for k, x in input_types.items() if self._feed[self.pairs[k]].dtype != x}
        for node in self.ours.nodes:
            self._pair(node)
        self._drop_the_doubtful()
        self.outputs = pair_ports(self.ours.net.outputs, self.theirs.net.outputs)
        self.same -= {name for name, x in self.outputs.items() if self._root(name) != self._first.get(x, x)}
        self.pairs |= self.outputs
        return self

    @cached_property
    def values(self) -> dict[str, Any]:
        """All of the reference's."""
        whole = Part(self.theirs.net, self.theirs.nodes, list(self.theirs.makers))
        return {**self._feed, **whole.run(self._feed)}

    def with_a_place(self, node: Node) -> Node:
        """The reference may know the module and the line of a node, where the model's own file does not."""
        theirs = self.theirs.makers.get(self.pairs.get(node.makes[-1], ""))
        if not theirs or node.source or theirs.op != node.op:
            return node
        return replace(node, scope=node.scope or theirs.scope, source=theirs.source, code=theirs.code)

    def _root(self, name: str) -> str | None:
        return self._first.get(self.pairs[name], self.pairs[name]) if name in self.pairs else None

    def _key(self, net: Net, node: Node, names: Mapping[str, Any]) -> Hashable:
        proto = net.protos[node.index]
        attributes = sorted(each.SerializeToString() for each in proto.attribute)
        inputs = [_sample(net.weights[x]) if x in net.weights else names.get(x, x) for x in proto.input]
        inner = [names.get(name, name) for name in node.reads if name not in proto.input]
        return proto.op_type, *attributes, *inputs, *inner, len(node.makes)

    def _same_weights(self, net: Net, node: Node, theirs: Node) -> bool:
        reference = self.theirs.net
        names = zip(net.protos[node.index].input, reference.protos[theirs.index].input, strict=True)
        arrays = [(net.weights[a], reference.weights[b]) for a, b in names if a in net.weights]
        return all(a is b or np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in arrays)

    def _pair(self, node: Node) -> None:
        net = self.ours.net
        alike = self._twins.get(self._key(net, node, {x: self._root(x) for x in node.reads}), [])
        twins = [each for each in alike if self._same_weights(net, node, each)]
        twin = next((each for each in twins if each.makes == node.makes), next(iter(twins), None))
        if twin:
            self.pairs |= dict(zip(node.makes, twin.makes, strict=True))
            if node.op in SIZES or self.narrow.keys().isdisjoint(node.reads):
                self.same.update(node.makes)
                return
        if not twin and self._only_rounds(node):
            return  # it is run with the node that reads it
        results = self._run(node)
        for name in node.makes:
            if not twin and (partner := self._partner(name, results.get(name))):
                self.pairs[name] = partner
            partner = self.pairs.get(name) or pair_ports(net.outputs, self.theirs.net.outputs).get(name)
            if partner and is_float(results.get(name)) and results[name].dtype != self.values[partner].dtype:
                self.narrow[name] = results[name].dtype

    def _only_rounds(self, node: Node) -> bool:
        """Or makes no activation. The next node is then the first that could have a partner."""
        if any(name in self.ours.net.outputs for name in node.makes):
            return False
        if self.ours.of_the_inputs.isdisjoint(node.makes) or re.fullmatch("(MatMul|Conv)Integer", node.op):
            return True
        return node.op in ROUNDS and (
            node.op != "DequantizeLinear" or not self._since_the_last_pair(node.makes[0], computing=True)
        )

    def _since_the_last_pair(self, name: str, computing: bool = False) -> list[Node]:
        nodes = self.ours.back_to([name], self.pairs)
        return [x for x in nodes if x.op not in ROUNDS] if computing else nodes

    def _run(self, node: Node) -> dict[str, Any]:
        nodes = self.ours.back_to(node.makes, self.pairs.keys() | self._unpaired.keys())
        part = LossyPart(self.ours.net, nodes, node.makes)
        try:
            feed = {
                x: as_type(self.values[self.pairs[x]], self.narrow.get(x))
                if x in self.pairs
                else self._unpaired[x]
                for x in part.inputs
            }
            results = part.run(feed)
        except Exception as error:
            raise_if_of_the_machine(error)
            return {}  # a fault may be that it cannot run. Names and wiring are then all there is
        self._unpaired |= results
        return results

    def _candidates(self, name: str, value: Any) -> dict[str, float]:
        """With the error of each."""
        nodes = self._since_the_last_pair(name)
        kinds, errors = self.ours.next_kinds(name), {}
        # Its namesake in the same module is out of reach where the model has lost a whole branch.
        theirs = self.theirs.makers.get(name)
        is_renumbered = not theirs or not nodes[-1].scope or theirs.scope != nodes[-1].scope
        for each in [*self._within_reach(nodes), *([] if is_renumbered else [name])]:
            want, is_namesake = self.values[each], each == name
            fits = bool(kinds) and kinds == self.theirs.next_kinds(each)
            if isinstance(value, np.ndarray) and isinstance(want, np.ndarray) and value.shape == want.shape:
                if is_float(value) == is_float(want):
                    error = distance(value, want)
                    if fits or error < (NEAR if is_namesake else EXACT):
                        errors[each] = error
            elif fits and (is_namesake or value is None):
                errors[each] = np.inf
        return errors

    def _agrees_later(self, name: str, shape: tuple[int, ...], error: float) -> bool:
        """Two exporters may take the same steps in another order, and differ only on the way."""
        before = dict(self._unpaired)
        try:
            for _ in range(STEPS_AHEAD):
                reader = next(iter(self.ours.readers[name]), None)
                if not reader or _products(self._since_the_last_pair(name := reader.makes[0])):
                    return False
                value = self._run(reader).get(name, ())
                errors = self._candidates(name, value).values() if np.shape(value) == shape else ()
                if min(errors, default=1) < min(error, NEAR) / 10:
                    return True
            return False
        finally:
            self._unpaired = before

    def _partner(self, name: str, value: Any) -> str | None:
        if not (errors := self._candidates(name, value)):
            return None
        nodes = self._since_the_last_pair(name)
        # To pair it with its own input says that the reference lacks this step, which needs good evidence.
        inputs = {self.pairs.get(x) for node in nodes for x in node.reads} - {name}
        errors = {
            x: error
            for x, error in errors.items()
            if x not in inputs or (name not in errors and error < NEAR / 3)
        } or errors
        least = min(errors.values())
        is_doubtful = least > (NEAR if name in errors else NEAR / 10)
        if is_doubtful and self._agrees_later(name, np.shape(value), least):
            return None
        good = [x for x, error in errors.items() if least > NEAR or error <= AS_GOOD * least + EXACT]
        if name not in good and least > NEAR:  # with no values to go by, a product must stand for a product
            start = self.pairs.values()
            good = [x for x in good if _products(self.theirs.back_to([x], {*start})) == _products(nodes)]
            good.sort(key=lambda each: (each in start, errors[each]))
        partner = name if name in good else next(iter(good), None)
        if partner:
            self._errors[name] = errors[partner]
        return partner

    def _within_reach(self, nodes: Sequence[Node]) -> Iterator[str]:
        """What the reference computes from the activations that these nodes read, nearest first."""
        read = (
            self.pairs[x] for node in nodes if node.op not in SIZES for x in node.reads if x in self.pairs
        )
        known = dict.fromkeys(name for name in read if name in self.activations)
        # A factor for each channel is likely undone by the next layer's weights, as SmoothQuant does.
        rescales = any(
            np.size(self.ours.net.weights.get(x, 0)) > 1
            for y in nodes
            if y.op in ("Mul", "Div")
            for x in y.reads
        )
        yield from (x for x in list(known) if not _products(nodes) and (x in nodes[-1].makes or not rescales))
        pending = deque([*(node for name in known for node in self.theirs.readers[name]), *self._lookups])
        fused = any("Attention" in node.op for node in nodes)
        depth = dict.fromkeys(known, 0)  # in products
        while pending and len(depth) < FARTHEST:
            node = pending.popleft()
            reads = [name for name in node.reads if name in self.activations]
            if node.makes[0] in depth or not all(name in depth for name in reads):
                continue
            own = max((depth[name] for name in reads), default=0) + _products([node])
            if own <= _products(nodes) + 2 * fused:
                depth |= dict.fromkeys(node.makes, own)
                yield from node.makes
                pending += [reader for name in node.makes for reader in self.theirs.readers[name]]

    @cached_property
    def _lookups(self) -> list[Node]:
        """They make an activation from none, as an embedding does."""
        active = self.activations
        return [x for x in self.theirs.nodes if active.isdisjoint(x.reads) and not active.isdisjoint(x.makes)]

    def _drop_the_doubtful(self) -> None:
        far = {name for name, error in self._errors.items() if error > NEAR}
        vouched = {
            read
            for name in (self.pairs.keys() - far if far else ())
            for node in self._since_the_last_pair(name)
            if node.op not in SIZES
            for read in node.reads
        }
        for name in far - vouched - {*self.ours.net.outputs}:
            if self.pairs[name] != name:
                del self.pairs[name]


def _products(nodes: Sequence[Node]) -> int:
    return sum(bool(PRODUCTS.fullmatch(node.op)) for node in nodes)


def _sample(weight: np.ndarray) -> Hashable:
    return weight.dtype.name, weight.shape, repr(weight.flat[:4].tolist())
