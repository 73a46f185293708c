"""The search, written once for every backend: coarse to fine, until the rest of the model is clean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import PurePath

from firstbad.locate.graph import Node, module_of
from firstbad.locate.lab import Bench
from firstbad.locate.observe import Reading, observe
from firstbad.locate.regions import form_of, judgeable, regions
from firstbad.locate.shrink import shrink
from firstbad.locate.trial import CLEARLY_WRONG, Trial
from firstbad.records import BUG_SHOWED

MOST_ROUNDS = 6


@dataclass(frozen=True)
class Fault:
    nodes: list[Node]  # the guilty operations
    trial: Trial  # what they do on their own
    shown_by: list[Node]  # the same, with the innocent operation that raises if there is one
    minimal: bool = True
    module: str | None = None  # set when a module was proven guilty, rather than operations


@dataclass
class Search:
    bench: Bench
    faults: list[Fault] = field(default_factory=list)
    regions: list[list[Node]] = field(default_factory=list)
    readings: dict[tuple[Node, ...], Reading] = field(default_factory=dict)
    unexplained: Trial | None = None  # what still fails once the faults are taken out

    def run(self, bug: Trial) -> None:
        nodes = list(self.bench.graph.nodes)
        self.regions = regions(nodes, self.bench.wiring)
        for _ in range(MOST_ROUNDS):
            self.unexplained = bug
            found = self._one_round(nodes, bug)
            if not found:
                return
            self.faults += found
            guilty = {node for fault in found for node in fault.nodes}
            nodes = [node for node in nodes if node not in guilty]
            # A first fault can hide a second: a crash hides everything, and taps hide a fused one.
            self.bench.lab.say("checking the rest of the model")
            if not nodes or (bug := self.bench.trial(nodes)).outcome not in BUG_SHOWED:
                self.unexplained = None
                return

    def _one_round(self, nodes: list[Node], bug: Trial) -> list[Fault]:
        left = set(nodes)
        groups = [rest for region in self.regions if (rest := [node for node in region if node in left])]
        suspects = self._watch(groups) if bug.outcome == "wrong" else []
        if faults := self._confirm(suspects):
            return faults
        if guilty := self._each_alone(groups, bug):
            twins = [group for group in groups if group != guilty and form_of(group) == form_of(guilty)]
            return self._narrow_all([guilty, *twins], bug)
        if suspects and (made := self.readings[tuple(suspects[0])].made) and made > CLEARLY_WRONG:
            # It goes wrong only among its neighbours, but the replay proves where.
            return [Fault(suspects[0], bug, nodes, minimal=False)]
        self.bench.lab.say("no part fails alone, so bisecting")
        return [self._narrow(nodes)] if _explains(self.bench.trial(nodes), bug) else []

    def _watch(self, groups: list[list[Node]]) -> list[list[Node]]:
        """The groups that make an error of their own in a build with taps, worst first."""
        if len(groups) < 2:
            return []
        self.bench.lab.say(f"building with taps on {len(groups)} regions")
        readings = observe(self.bench, groups)
        self.readings |= dict(zip(map(tuple, groups), readings, strict=True))
        made = [(reading.made or 0, group) for reading, group in zip(readings, groups, strict=True)]
        return [group for excess, group in sorted(made, key=lambda pair: -pair[0]) if excess > 1]

    def _confirm(self, suspects: list[list[Node]]) -> list[Fault]:
        """A reading can be an artefact of the taps, so each suspect must also fail on its own."""
        clear = [group for group in suspects if (self.readings[tuple(group)].made or 0) > CLEARLY_WRONG]
        # A slight excess beside a real fault is innocent until the rest of the model still fails.
        return self._narrow_all(clear, None) or self._narrow_all(suspects, None, only_first=True)

    def _each_alone(self, groups: list[list[Node]], bug: Trial) -> list[Node] | None:
        """Try each kind of region alone, and then each with its neighbour."""
        for candidates in (groups, [left + right for left, right in pairwise(groups)]):
            distinct = {form_of(group): group for group in reversed(candidates)}
            ordered = sorted(distinct.values(), key=lambda group: (-_mentions(group, bug), group[0].index))
            self.bench.lab.say(f"building {len(ordered)} regions alone")
            self.bench.graph.prepare([node for group in ordered for node in group])
            if guilty := self.bench.first(ordered, lambda trial: _explains(trial, bug)):
                return guilty
        return None

    def _narrow_all(
        self, groups: list[list[Node]], bug: Trial | None, only_first: bool = False
    ) -> list[Fault]:
        def fails(trial: Trial) -> bool:
            return _explains(trial, bug) if bug else trial.outcome == "wrong"

        faults: list[Fault] = []
        narrowed: dict[object, tuple[list[Node], Fault]] = {}
        self.bench.graph.prepare([node for group in groups for node in group])
        for group in sorted(groups, key=lambda group: 0 if only_first else group[0].index):
            self.bench.lab.say(f"trying {module_of(group) or 'a region'} alone")
            if (earlier := narrowed.get(form_of(group))) and (twin := self._twin(group, *earlier)):
                faults.append(twin)
            elif fails(self.bench.trial(group)):
                faults.append(self._narrow(group))
                narrowed[form_of(group)] = group, faults[-1]
            if faults and only_first:
                break
        return faults

    def _twin(self, group: list[Node], earlier: list[Node], fault: Fault) -> Fault | None:
        """The same code as a region already shrunk needs one build, at the same operations."""
        same = dict(zip(earlier, group, strict=True))
        nodes = [same[node] for node in fault.nodes]
        trial = self.bench.trial(nodes)
        shown_by = [same[node] for node in fault.shown_by]
        return (
            replace(fault, nodes=nodes, trial=trial, shown_by=shown_by) if trial.shows(fault.trial) else None
        )

    def _narrow(self, group: list[Node]) -> Fault:
        bench, bug = self.bench, self.bench.trial(group)
        likely = sorted(
            (node for node in group if _mentions([node], bug)), key=lambda node: -_mentions([node], bug)
        )
        if bug.outcome == "wrong" and len(group) > 1 and not bench.is_full(group):
            singles = judgeable([[node] for node in group], bench.wiring)
            readings = observe(bench, singles)
            self.readings |= dict(zip(map(tuple, singles), readings, strict=True))
            ranked = sorted(zip(singles, readings, strict=True), key=lambda pair: -(pair[1].made or 0))
            likely = [single[-1] for single, reading in ranked if (reading.made or 0) > 1]
        nodes = shown_by = shrink(bench, group, likely[:2])
        # The operation that raises is innocent if those before it already give a wrong result.
        if bug.outcome == "crash" and len(nodes) > 1 and bench.trial(nodes[:-1]).excess > CLEARLY_WRONG:
            nodes = shrink(bench, nodes[:-1])
        return Fault(nodes, bench.trial(nodes), shown_by)


def _explains(trial: Trial, bug: Trial) -> bool:
    """A wrong value can be small where it is made and large at the output, so its size says nothing here."""
    if bug.outcome == "wrong":
        return trial.outcome == "wrong"
    return trial.shows(bug)


def _mentions(nodes: Sequence[Node], bug: Trial) -> int:
    """How strongly a failure's text points at these nodes. It only decides what is tried first."""
    if not bug.failure:
        return 0
    trace, words = bug.failure.trace, set(re.findall(r"\w+", bug.failure.message))

    def score(node: Node) -> int:
        file, _, line = (node.source or "").rpartition(":")
        names = {name.rpartition(".")[2] for name in (node.op, *node.lowered)}
        by_line = bool(file) and f'{PurePath(file).name}", line {line},' in trace
        return 2 * by_line + bool(names & words) + any(f"aten.{name}." in trace for name in names)

    return max(map(score, nodes))
