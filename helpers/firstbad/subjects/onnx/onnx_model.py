"""The user's whole .onnx file, and its graph as the search cuts it."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firstbad.errors import SetupError
from firstbad.judge.compare import compare
from firstbad.judge.leaves import leaves
from firstbad.judge.outcomes import Failure
from firstbad.search.contracts import Backend, Draft, Given, Graph, Node, inputs_of, needed
from firstbad.search.recipe import Form
from firstbad.subjects.onnx import onnx_repro
from firstbad.subjects.onnx.feeds import fitted, in_words, made_up
from firstbad.subjects.onnx.net import Net, every_node
from firstbad.subjects.onnx.onnx_problem import OnnxProblem
from firstbad.subjects.onnx.unoptimised import Feed, Unoptimised

RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}
STANDARD = ("", "ai.onnx", "ai.onnx.ml")


class OnnxModel(OnnxProblem):
    form = Form()  # an .onnx file needs no word on its shapes

    def __init__(self, path: Path, reference: Path | None, given: Sequence[Any] | None) -> None:
        self._net = net = Net.load(path)
        theirs = Net.load(reference, sharing=net) if reference else net
        if (len(net.inputs), len(net.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
            raise SetupError(
                "The reference has another number of inputs or outputs. Give one of the same model."
            )
        self._made_up = given is None
        inputs = pair_ports(list(net.inputs), list(theirs.inputs))
        feeds = [fitted(feed, net.inputs) for feed in given] if given else made_up(net, theirs, inputs)
        their_feeds = [{inputs[name]: value for name, value in feed.items()} for feed in feeds]
        counterparts = list(pair_ports(net.outputs, theirs.outputs).values())
        super().__init__(path, feeds, net.outputs, theirs, their_feeds, counterparts)

    def check_reference(self) -> None:
        if random := _random_operations(self._net) | _random_operations(self.reference):
            raise _refusal(min(random))
        try:
            self._check_two_runs()
            self.expected()
        except Exception as error:
            advice = (
                "Pass --inputs, as these were made up." if self._made_up else "Check the file and its inputs."
            )
            reason = str(Failure.of(error)).rstrip(".")
            raise SetupError(f"The reference fails even unoptimised, with {reason}. {advice}") from error

    def _check_two_runs(self) -> None:
        """Rounding is measured by running again, so randomness would pass for it."""
        protos = every_node(self.reference.protos)
        if any(
            x.op_type == "Dropout" or x.domain not in STANDARD for x in protos
        ):  # others are known not to be
            session = Unoptimised(self.reference)
            for feed in self.reference_feeds:
                first, again = (leaves(session.run(feed)) for _ in range(2))
                if compare(again, first, first).wrong:
                    raise _refusal("two runs differ")

    def check_repeats(self) -> None:
        """The check of the reference has shown that it is not random."""

    def notes(self) -> list[str]:
        tried = in_words(self.feeds, with_ranges=self._made_up)
        if self._made_up:
            notes = [f"The inputs were made up: {tried}. Pass real ones with --inputs."]
        else:
            notes = [f"The inputs were {tried}."]
        if self._net is self.reference:
            notes.append(
                "The reference is the same file, unoptimised, so a fault of the exporter cannot show."
            )
        return notes

    def graph(self, call: int, backend: Backend) -> Graph:
        return OnnxGraph(self._net, self.reference, self.reference_feeds)

    def weight_count(self) -> int:
        return sum(each.size for each in self._net.weights.values())


def _random_operations(net: Net) -> set[str]:
    def is_training(proto: onnx.NodeProto) -> bool:
        ratio, training = (net.weights.get(name) for name in [*proto.input, "", ""][1:3])
        return bool(training is not None and training.any() and (ratio is None or ratio.any()))

    return {
        proto.op_type
        for proto in every_node(net.protos)
        if proto.op_type in RANDOM or (proto.op_type.endswith("Dropout") and is_training(proto))
    }


def _refusal(cause: str) -> SetupError:
    return SetupError(f"The model is random ({cause}), so no backend is to blame. Export it in eval mode.")


# An ONNX model as a graph that the search can cut, each piece with its own piece of the reference.


class OnnxGraph:
    def __init__(self, model: Net, reference: Net, reference_feeds: Sequence[Feed]) -> None:
        self.model, self.reference, self._feeds = model, reference, reference_feeds
        self.outputs = set(model.outputs)
        self.nodes = needed(model.nodes, self.outputs, always=lambda _: False)
        self._theirs = reference.nodes
        self._pairs = pair_values(model, reference)
        # The reference's values, by its own names, for each call.
        self._values = {name: [feed[name] for feed in reference_feeds] for name in reference.inputs}

    def can_judge(self, value: str) -> bool:
        return value in self._pairs

    def prepare(self, nodes: Sequence[Node]) -> None:
        self._compute([self._pairs[name] for node in nodes for name in node.reads if name in self._pairs])

    def _compute(self, names: Sequence[str]) -> None:
        if missing := [name for name in dict.fromkeys(names) if name not in self._values]:
            arrays = {name for name, x in self._values.items() if isinstance(x[0], np.ndarray)}
            whole = [name for node in self._theirs if arrays.issuperset(node.makes) for name in node.makes]
            known = {name: self._values[name] for name in (*self.reference.inputs, *whole)}
            feeds = [{name: x[call] for name, x in known.items()} for call in range(len(self._feeds))]
            piece = self.reference.piece(self._leading_to(missing, known), missing, feeds)
            results = list(map(Unoptimised(piece).run, feeds))
            self._values |= {name: [result[name] for result in results] for name in missing}

    def _leading_to(self, names: Sequence[str], known: Collection[str]) -> list[Node]:
        """The reference's nodes between the values that are known and those."""
        unknown = [node for node in self._theirs if not any(name in known for name in node.makes)]
        return needed(unknown, names, always=lambda _: False)

    def cut(self, nodes: Sequence[Node], outputs: Sequence[str], given: Given | None = None) -> OnnxProblem:
        inputs = [name for name in inputs_of(nodes) if name not in self.model.weights]
        tapped = {name: given.values[name] for name in inputs if given and name in given.values}
        untyped = [] if given else [name for name in outputs if name not in self.model.declared]
        self._compute([self._pairs[name] for name in (*inputs, *untyped) if name not in tapped])
        feeds: list[dict[str, np.ndarray]] = [
            {
                name: tapped[name] if name in tapped else self._values[self._pairs[name]][call]
                for name in inputs
            }
            for call in ([given.call] if given else range(len(self._feeds)))
        ]
        their_feeds = [{self._pairs[name]: value for name, value in feed.items()} for feed in feeds]
        counterparts = [self._pairs[name] for name in outputs]
        theirs = nodes if self.model is self.reference else self._leading_to(counterparts, their_feeds[0])
        # On a KeyError the reference needs more than these nodes read, so they cannot be judged alone.
        reference = self.reference.piece(theirs, list(dict.fromkeys(counterparts)), their_feeds)
        model = replace(self.model.piece(nodes, outputs, feeds), output_types=self._types_of(outputs))
        return OnnxProblem(model, feeds, outputs, reference, their_feeds, counterparts, is_piece=True)

    def tapped(self, groups: Sequence[Sequence[Node]], taps: Sequence[Sequence[str]]) -> OnnxProblem:
        return self.cut(list(chain(*groups)), list(chain(*taps)))

    def _types_of(self, names: Sequence[str]) -> dict[str, int]:
        """As the file declares them, or else as the reference computes them."""
        types = {}
        for name in names:
            value = self._values.get(self._pairs[name], [None])[0]
            if name in self.model.declared and not self.model.declared[name].is_sequence:
                types[name] = self.model.declared[name].dtype
            elif isinstance(value, np.ndarray):
                types[name] = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        return types

    def drafts(self, nodes: Sequence[Node], outputs: Sequence[str], backend: Backend) -> Iterator[Draft]:
        problem = self.cut(nodes, outputs)
        pairs = {name: self._pairs[name] for name in problem.feeds[0]}
        return onnx_repro.drafts(problem, pairs, self.model is self.reference, backend, nodes)


# Which value of a reference file answers to which value of the model. Names may have shifted.


def pair_values(model: Net, reference: Net) -> dict[str, str]:
    ours, theirs = model.nodes, reference.nodes
    if model is reference:
        return {name: name for name in (*model.inputs, *(value for node in ours for value in node.makes))}

    def matches(key: Callable[[Node], Hashable]) -> list[tuple[Node, Node]]:
        matcher = SequenceMatcher(None, list(map(key, ours)), list(map(key, theirs)), autojunk=False)
        return [
            (ours[a + step], theirs[b + step])
            for a, b, size in matcher.get_matching_blocks()
            for step in range(size)
        ]

    by_name = matches(lambda node: (node.op, node.scope, node.makes))
    by_kind = matches(lambda node: (node.op, node.scope))
    nodes = by_name if len(by_name) >= len(by_kind) else by_kind
    # Two nodes are not paired just for their kind where the graphs have little else in common.
    nodes = nodes if 2 * len(nodes) >= min(len(ours), len(theirs)) else []
    pairs: dict[str, str] = {}
    for a, b in nodes:  # what feeds paired nodes, which covers an inserted or a replaced node
        if len(a.reads) == len(b.reads):
            pairs |= {
                x: y
                for x, y in zip(a.reads, b.reads, strict=True)
                if x not in model.weights and y not in reference.weights
            }
    for a, b in nodes:
        pairs |= dict(zip(a.makes, b.makes, strict=False))
    return (
        pairs
        | pair_ports(list(model.inputs), list(reference.inputs))
        | pair_ports(model.outputs, reference.outputs)
    )


def pair_ports(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    return dict(zip(ours, ours if Counter(ours) == Counter(theirs) else theirs, strict=False))
