"""An ONNX model as a graph that the search can cut, each piece with its own piece of the reference."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import onnx

from firstbad.locate.backend import Backend
from firstbad.locate.graph import Draft, Given, Node, inputs_of, needed
from firstbad.onnx_graphs import repro
from firstbad.onnx_graphs.net import Net
from firstbad.onnx_graphs.pairing import pair_values
from firstbad.onnx_graphs.problem import OnnxProblem
from firstbad.onnx_graphs.reference import Feed, Unoptimised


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
        return repro.drafts(problem, pairs, self.model is self.reference, backend, nodes)
