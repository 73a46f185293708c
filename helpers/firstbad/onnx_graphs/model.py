"""The user's whole .onnx file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from firstbad.errors import SetupError
from firstbad.locate.backend import Backend
from firstbad.locate.compare import compare
from firstbad.locate.failure import Failure
from firstbad.locate.graph import Graph, Problem
from firstbad.locate.leaves import leaves
from firstbad.locate.trial import Trial
from firstbad.onnx_graphs.feeds import fitted, in_words, made_up
from firstbad.onnx_graphs.graph import OnnxGraph
from firstbad.onnx_graphs.net import Net, every_node
from firstbad.onnx_graphs.pairing import pair_ports
from firstbad.onnx_graphs.problem import OnnxProblem
from firstbad.onnx_graphs.reference import Unoptimised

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
    is_dynamic = False  # an .onnx file needs no word on its shapes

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

    def watch_modules(self, backend: Backend) -> Mapping[str, Trial]:
        return {}

    def has_module(self, name: str) -> bool:
        return False

    def called_by(self, module: str) -> Sequence[str]:
        return ()

    def part(self, module: str) -> Callable[[], Problem]:
        return lambda: self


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
