"""Divide a graph where a fusion is least likely to be cut: at the boundaries of modules."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

from firstbad.locate.graph import Node, Wiring

LARGEST = 48
CHOOSES = re.compile(r"topk|sort|argm(ax|in)|kthvalue|median|aten\.(max|min)$", re.IGNORECASE)


def regions(nodes: Sequence[Node], wiring: Wiring) -> list[list[Node]]:
    return judgeable(list(_divide(nodes, wiring, depth=0, whole=len(nodes))), wiring)


def ending_at_choices(groups: Sequence[Sequence[Node]], wiring: Wiring) -> list[list[Node]]:
    """Cut after each top-k, sort or argmax. What follows is then replayed on the backend's own choice."""
    pieces: list[list[Node]] = []
    for group in groups:
        ends = [at + 1 for at, node in enumerate(group[:-1]) if CHOOSES.search(node.op)]
        pieces += [list(group[start:end]) for start, end in pairwise([0, *ends, len(group)])]
    return judgeable(pieces, wiring)


def judgeable(groups: Sequence[Sequence[Node]], wiring: Wiring) -> list[list[Node]]:
    """Join each group to the next until the reference has a counterpart of all that it hands on."""
    joined: list[list[Node]] = []
    for group in groups:
        if joined and not all(map(wiring.graph.can_judge, wiring.outputs_of(joined[-1]))):
            joined[-1] += group
        else:
            joined.append(list(group))
    return joined


def _divide(nodes: Sequence[Node], wiring: Wiring, depth: int, whole: int) -> Iterator[list[Node]]:
    for module, run in groupby(nodes, key=lambda node: node.scope[depth : depth + 1]):
        members = list(run)
        if not module:
            yield from _chunks(members, wiring)
        elif len(members) <= LARGEST and len(members) < whole:
            yield members
        else:
            yield from _divide(members, wiring, depth + 1, whole)


def _chunks(nodes: list[Node], wiring: Wiring) -> Iterator[list[Node]]:
    """Code with no modules is cut where the fewest values cross."""
    while len(nodes) > LARGEST:
        end = min(range(LARGEST, LARGEST // 3, -1), key=lambda end: len(wiring.outputs_of(nodes[:end])))
        yield nodes[:end]
        nodes = nodes[end:]
    yield nodes


def form_of(nodes: Sequence[Node]) -> Hashable:
    """Equal for the same code on the same shapes, as in two layers of a transformer."""
    numbers: dict[str, int] = {}
    return tuple(
        (node.form, tuple(numbers.setdefault(value, len(numbers)) for value in node.reads + node.makes))
        for node in nodes
    )
