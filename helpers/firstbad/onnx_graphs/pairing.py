"""Which value of a reference file answers to which value of the model. Names may have shifted."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from difflib import SequenceMatcher

from firstbad.locate.graph import Node
from firstbad.onnx_graphs.net import Net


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
