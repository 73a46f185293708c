"""The user's whole .onnx file, and its graph as the search cuts it."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firstbad.errors import SetupError
from firstbad.judge.compare import compare
from firstbad.judge.leaves import as_numpy, is_array, leaves
from firstbad.judge.outcomes import Failure
from firstbad.search.contracts import Backend, Draft, Given, Graph, Node, inputs_of, needed
from firstbad.search.recipe import Form
from firstbad.subjects.onnx import onnx_repro
from firstbad.subjects.onnx.conversions import NARROW, added_conversions, as_type, is_float
from firstbad.subjects.onnx.feeds import fitted, in_words, made_up
from firstbad.subjects.onnx.net import Net, Port, every_node
from firstbad.subjects.onnx.onnx_problem import OnnxProblem
from firstbad.subjects.onnx.pairing import Pairing, pair_ports
from firstbad.subjects.onnx.unoptimised import FLOATS, Feed, Unoptimised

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

    def __init__(
        self, path: Path, reference: Path | None, given: Sequence[Any] | None, net: Net | None = None
    ) -> None:
        self.path = path
        self.net = net = net or Net.load(path)
        theirs = Net.load(reference, sharing=net) if reference else net
        if len(net.inputs) != len(theirs.inputs) or len(net.outputs) > len(theirs.outputs):
            raise SetupError(
                f"The file takes {list(net.inputs)} and returns {net.outputs}, but the reference takes "
                f"{list(theirs.inputs)} and returns {theirs.outputs}. Give one of the same model."
            )
        self.conversions = added_conversions(net, theirs)
        self.is_made_up = given is None
        self.their_inputs = inputs = pair_ports(list(net.inputs), list(theirs.inputs))
        if self.conversions:  # inputs in the reference's dtype suit both
            ports = {name: theirs.inputs[inputs[name]] for name in net.inputs}
            calls = (
                [_in_types(x, ports) for x in given]
                if given
                else made_up(replace(net, inputs=ports), theirs, inputs)[:1]
            )
            wide = [fitted(feed, ports) for feed in calls]
            feeds = [fitted(_in_types(feed, net.inputs), net.inputs) for feed in wide]
        else:
            wide = feeds = [fitted(x, net.inputs) for x in given] if given else made_up(net, theirs, inputs)
        their_feeds = [{inputs[name]: value for name, value in feed.items()} for feed in wide]
        counterparts = list(pair_ports(net.outputs, theirs.outputs).values())
        super().__init__(path, feeds, net.outputs, theirs, their_feeds, counterparts, bool(self.conversions))

    def with_file(self, path: Path) -> "OnnxModel":
        """Another file with the same inputs and outputs."""
        other = copy.copy(self)
        other.model = other.path = path
        return other

    def check_reference(self) -> None:
        if random := _random_operations(self.net) | _random_operations(self.reference):
            raise _refusal(min(random))
        try:
            self._check_two_runs()
            self.expected()
        except Exception as error:
            advice = (
                "Pass --inputs, as these were made up."
                if self.is_made_up
                else "Check the file and its inputs."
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

    def inputs_in_words(self) -> str:
        tried = in_words(self.feeds, with_ranges=self.is_made_up)
        if self.is_made_up:
            return f"The inputs were made up: {tried}. Pass real ones with --inputs."
        return f"The inputs were {tried}."

    def notes(self) -> list[str]:
        notes = [self.inputs_in_words()]
        if unread := [name for name in self.reference.outputs if name not in self.counterparts]:
            notes.append(f"Not compared, since the file returns no such output: {', '.join(unread)}.")
        if self.net is self.reference:
            notes.append(
                "The reference is the same file, unoptimised, so a fault of the exporter cannot show."
            )
        return notes

    def graph(self, call: int, backend: Backend) -> Graph:
        return OnnxGraph(self.net, self.reference, self.reference_feeds)

    def weight_count(self) -> int:
        return sum(each.size for each in self.net.weights.values())


def _in_types(given: Any, ports: Mapping[str, Port]) -> Any:
    """With its floats cast to the float types of those inputs."""

    def cast(value: Any, port: Port | None) -> Any:
        if not (port and port.dtype in {*FLOATS, *NARROW} and is_array(value) and is_float(as_numpy(value))):
            return value
        return as_type(as_numpy(value), onnx.helper.tensor_dtype_to_np_dtype(port.dtype))

    if isinstance(given, tuple):
        return tuple(map(cast, given, chain(ports.values(), repeat(None))))
    return {name: cast(value, ports.get(name)) for name, value in given.items()}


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
        self._pairs = {name: name for name in (*model.inputs, *(x for y in self.nodes for x in y.makes))}
        if model is not reference:
            pairing = Pairing(model, reference, reference_feeds[0]).run({})
            self._pairs, self.nodes = pairing.pairs, list(map(pairing.with_a_place, self.nodes))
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
        return OnnxProblem(model, feeds, outputs, reference, their_feeds, counterparts, is_lazy=True)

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
