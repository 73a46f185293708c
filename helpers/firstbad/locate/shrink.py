"""Shrink a failing set of operations to one from which none can be removed."""

from bisect import bisect_left
from collections.abc import Sequence

from firstbad.locate.graph import Node, needed
from firstbad.locate.lab import Bench
from firstbad.locate.trial import Trial

MOST_TO_THIN = 40  # past this, removing operations one at a time costs more than it tells


def shrink(bench: Bench, nodes: Sequence[Node], likely: Sequence[Node] = ()) -> list[Node]:
    """`nodes` must fail on their own. Only a set that was built, and failed in the same way, is kept."""
    bug = bench.trial(nodes)
    if alone := bench.first(([node] for node in likely), lambda trial: trial.shows(bug)):
        return alone
    nodes = list(nodes)
    for strategy in (drop_tail, drop_bystanders, drop_head, drop_one_at_a_time):
        bench.lab.say(f"shrinking {len(nodes)} operations")
        nodes = strategy(bench, nodes, bug)
    return nodes


def drop_tail(bench: Bench, nodes: list[Node], bug: Trial) -> list[Node]:
    ends = [end for end in range(1, len(nodes)) if _judgeable(bench, nodes[:end])]
    found = bisect_left(ends, True, key=lambda end: bench.trial(nodes[:end]).shows(bug))
    return nodes[: ends[found]] if found < len(ends) else nodes


def drop_head(bench: Bench, nodes: list[Node], bug: Trial) -> list[Node]:
    starts = [start for start in range(len(nodes) - 1, 0, -1) if _judgeable(bench, nodes[:start])]
    found = bisect_left(starts, True, key=lambda start: bench.trial(nodes[start:]).shows(bug))
    return nodes[starts[found] :] if found < len(starts) else nodes


def drop_bystanders(bench: Bench, nodes: list[Node], bug: Trial) -> list[Node]:
    """Keep only what the last operation depends on."""
    fewer = needed(nodes, (), always=lambda node: node is nodes[-1])
    return fewer if bench.trial(fewer).shows(bug) else nodes


def drop_one_at_a_time(bench: Bench, nodes: list[Node], bug: Trial) -> list[Node]:
    start = 0
    while 1 < len(nodes) <= MOST_TO_THIN:
        # Go on from the last removal: the operations before it were just found to be needed.
        order = [*range(start, len(nodes)), *range(start)]
        fewer = bench.first((nodes[:at] + nodes[at + 1 :] for at in order), lambda trial: trial.shows(bug))
        if not fewer:
            break
        start = next(at for at, node in enumerate(nodes) if node not in fewer) % len(fewer)
        nodes = fewer
    return nodes


def _judgeable(bench: Bench, nodes: list[Node]) -> bool:
    return all(map(bench.graph.can_judge, bench.wiring.outputs_of(nodes)))
