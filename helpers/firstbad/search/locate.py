"""The search, written once for every backend: coarse to fine, until the rest of the model is clean."""

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import PurePath

from firstbad.judge.expected import CloseCalls
from firstbad.judge.outcomes import CLEARLY_WRONG, Verdict
from firstbad.records import BUG_SHOWED
from firstbad.search.contracts import (
    Backend,
    Given,
    Graph,
    HasModules,
    Node,
    Problem,
    Wiring,
    inputs_of,
    module_of,
    needed,
)
from firstbad.search.trials import Pieces, Runner
from firstbad.workers import Died, tell

# Build once with taps, then replay: the error that each group makes, apart from the error it inherits.


@dataclass(frozen=True)
class Reading:
    """Both in multiples of what rounding explains. None where it could not be measured."""

    made: float | None = None
    inherited: float | None = None


def observe(pieces: Pieces, groups: Sequence[Sequence[Node]]) -> list[Reading]:
    """One reading for each group. The taps can hide a bug, so a quiet reading clears nobody."""
    taps = [pieces.wiring.outputs_of(group) for group in groups]
    is_full = pieces.is_full([node for group in groups for node in group])
    readings = pieces.runner.attempt(
        partial(_read, pieces.graph, groups, taps, pieces.runner.backend), is_full
    )
    return [Reading()] * len(groups) if isinstance(readings, Died) or not readings else readings


def _read(
    graph: Graph, groups: Sequence[Sequence[Node]], taps: list[list[str]], backend: Backend
) -> list[Reading]:
    try:
        given, drift = _worst_call(graph.tapped(groups, taps), backend)
    except Exception:
        return []
    return [
        Reading(
            _replay(graph, group, values, given, backend),
            max((drift.get(value, 0.0) for value in inputs_of(group)), default=0.0),
        )
        for group, values in zip(groups, taps, strict=True)
    ]


def _worst_call(tapped: Problem, backend: Backend) -> tuple[Given, dict[str, float]]:
    """The first call that goes wrong, or else the first: its number, its values, and how far each is off."""
    each = list(map(backend.yardstick, tapped.expected()))
    if len(each) == 1:  # near ties cost several runs to rule out, and only matter for choosing the call
        each = [replace(each[0], close_calls=CloseCalls)]
    calls = []
    for call, (expected, actual) in enumerate(zip(each, tapped.run(backend), strict=True)):
        names = [name for name in expected.eager if name in actual]
        drift = {name: expected.compare_one(name, actual[name]).excess for name in names}
        calls.append((Given(actual, call), drift))
        if max(drift.values(), default=0) > 1:
            return calls[-1]
    return calls[0]


def _replay(
    graph: Graph, group: Sequence[Node], taps: list[str], given: Given, backend: Backend
) -> float | None:
    try:
        expected = backend.yardstick(graph.cut(group, taps, given).expected()[0])
        return max((expected.compare_one(name, given.values[name]).excess for name in taps), default=None)
    except Exception:
        return None  # the reference cannot take what the backend handed on, such as a wrong shape


MOST_ROUNDS = 6


@dataclass(frozen=True)
class Fault:
    nodes: list[Node]  # the guilty operations
    trial: Verdict  # what they do on their own
    shown_by: list[Node]  # the same, with the innocent operation that raises if there is one
    minimal: bool = True
    module: str | None = None  # set when a module was proven guilty, rather than operations

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(node.op for node in self.nodes)


@dataclass
class Search:
    pieces: Pieces
    faults: list[Fault] = field(default_factory=list)
    regions: list[list[Node]] = field(default_factory=list)
    readings: dict[tuple[Node, ...], Reading] = field(default_factory=dict)
    unexplained: Verdict | None = None  # what still fails once the faults are taken out

    def run(self, bug: Verdict) -> None:
        nodes = list(self.pieces.graph.nodes)
        self.regions = regions(nodes, self.pieces.wiring)
        for _ in range(MOST_ROUNDS):
            self.unexplained = bug
            found = self._one_round(nodes, bug)
            if not found:
                return
            self.faults += found
            guilty = {node for fault in found for node in fault.nodes}
            nodes = [node for node in nodes if node not in guilty]
            # A first fault can hide a second: a crash hides everything, and taps hide a fused one.
            tell("checking the rest of the model")
            if not nodes or (bug := self.pieces.trial(nodes)).outcome not in BUG_SHOWED:
                self.unexplained = None
                return

    def _one_round(self, nodes: list[Node], bug: Verdict) -> list[Fault]:
        left = set(nodes)
        groups = [rest for region in self.regions if (rest := [node for node in region if node in left])]
        suspects = self._watch(groups) if bug.outcome == "wrong" and not bug.in_backward else []
        if faults := self._confirm(suspects):
            return faults
        if guilty := self._each_alone(groups, bug):
            twins = [group for group in groups if group != guilty and form_of(group) == form_of(guilty)]
            return self._narrow_all([guilty, *twins], bug)
        if suspects and (made := self.readings[tuple(suspects[0])].made) and made > CLEARLY_WRONG:
            # It goes wrong only among its neighbours, but the replay proves where.
            return [Fault(suspects[0], bug, nodes, minimal=False)]
        tell("no part fails alone, so bisecting")
        return [self._narrow(nodes)] if _explains(self.pieces.trial(nodes), bug) else []

    def _watch(self, groups: list[list[Node]]) -> list[list[Node]]:
        """The groups that make an error of their own in a build with taps, worst first."""
        if len(groups) < 2:
            return []
        tell(f"building with taps on {len(groups)} regions")
        readings = observe(self.pieces, groups)
        self.readings |= dict(zip(map(tuple, groups), readings, strict=True))
        made = [(reading.made or 0, group) for reading, group in zip(readings, groups, strict=True)]
        return [group for excess, group in sorted(made, key=lambda pair: -pair[0]) if excess > 1]

    def _confirm(self, suspects: list[list[Node]]) -> list[Fault]:
        """A reading can be an artefact of the taps, so each suspect must also fail on its own."""
        clear = [group for group in suspects if (self.readings[tuple(group)].made or 0) > CLEARLY_WRONG]
        # A slight excess beside a real fault is innocent until the rest of the model still fails.
        return self._narrow_all(clear, None) or self._narrow_all(suspects, None, only_first=True)

    def _each_alone(self, groups: list[list[Node]], bug: Verdict) -> list[Node] | None:
        """Try each kind of region alone, and then each with its neighbour."""
        # A gradient's error flows back, so it is made at the last wrong weight, or soon after it.
        excess = bug.comparison.gradients if bug.comparison else {}
        reached = [
            x.index for group in groups for x in group if any(excess.get(y, 0) > 1 for y in x.gradients)
        ]
        start = max(reached, default=0)

        def distance(group: list[Node]) -> tuple[bool, int]:
            return group[-1].index < start, abs(group[-1].index - start)

        for candidates in (groups, [left + right for left, right in pairwise(groups)]):
            ranked = sorted(candidates, key=lambda group: (-_mentions(group, bug), distance(group)))
            distinct = {form_of(group): group for group in reversed(ranked)}
            ordered = [group for group in ranked if distinct[form_of(group)] is group]
            tell(f"building {len(ordered)} regions alone")
            self.pieces.graph.prepare([node for group in ordered for node in group])
            if guilty := self.pieces.first(ordered, lambda trial: _explains(trial, bug)):
                return guilty
        return None

    def _narrow_all(
        self, groups: list[list[Node]], bug: Verdict | None, only_first: bool = False
    ) -> list[Fault]:
        def fails(trial: Verdict) -> bool:
            return _explains(trial, bug) if bug else trial.outcome == "wrong"

        faults: list[Fault] = []
        narrowed: dict[object, tuple[list[Node], Fault]] = {}
        self.pieces.graph.prepare([node for group in groups for node in group])
        for group in sorted(groups, key=lambda group: 0 if only_first else group[0].index):
            tell(f"trying {module_of(group) or 'a region'} alone")
            if (earlier := narrowed.get(form_of(group))) and (twin := self._twin(group, *earlier)):
                faults.append(twin)
            elif fails(self.pieces.trial(group)):
                faults.append(self._narrow(group))
                narrowed[form_of(group)] = group, faults[-1]
            if faults and only_first:
                break
        return faults

    def _twin(self, group: list[Node], earlier: list[Node], fault: Fault) -> Fault | None:
        """The same code as a region already shrunk needs one build, at the same operations."""
        same = dict(zip(earlier, group, strict=True))
        nodes = [same[node] for node in fault.nodes]
        trial = self.pieces.trial(nodes)
        shown_by = [same[node] for node in fault.shown_by]
        return (
            replace(fault, nodes=nodes, trial=trial, shown_by=shown_by) if trial.shows(fault.trial) else None
        )

    def _narrow(self, group: list[Node]) -> Fault:
        pieces, bug = self.pieces, self.pieces.trial(group)
        likely = sorted(
            (node for node in group if _mentions([node], bug)), key=lambda node: -_mentions([node], bug)
        )
        if bug.outcome == "wrong" and not bug.in_backward and len(group) > 1 and not pieces.is_full(group):
            singles = judgeable([[node] for node in group], pieces.wiring)
            readings = observe(pieces, singles)
            self.readings |= dict(zip(map(tuple, singles), readings, strict=True))
            ranked = sorted(zip(singles, readings, strict=True), key=lambda pair: -(pair[1].made or 0))
            likely = [single[-1] for single, reading in ranked if (reading.made or 0) > 1]
        nodes = shown_by = shrink(pieces, group, likely[:2])
        # The operation that raises is innocent if those before it already give a wrong result.
        if bug.outcome == "crash" and len(nodes) > 1 and pieces.trial(nodes[:-1]).excess > CLEARLY_WRONG:
            nodes = shrink(pieces, nodes[:-1])
        return Fault(nodes, pieces.trial(nodes), shown_by)


def _explains(trial: Verdict, bug: Verdict) -> bool:
    """A wrong value can be small where it is made and large at the output, so its size says nothing here."""
    if bug.outcome == "wrong":
        return trial.outcome == "wrong" and (bug.in_backward or not trial.in_backward)
    return trial.shows(bug)


def _mentions(nodes: Sequence[Node], bug: Verdict) -> int:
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


# Trials on the model's own modules: for bugs that need its Python, and for those that cutting invents.


def guilty_modules(runner: Runner, model: HasModules, nodes: Sequence[Node], bug: Verdict) -> list[Fault]:
    """The smallest modules that are proven guilty. At worst, that is the whole model."""
    guilty = {}
    if bug.outcome == "wrong" and not bug.in_backward:
        tell("watching the model's own modules")
        watched = runner.attempt(partial(model.watch_modules, runner.backend))
        guilty = {} if isinstance(watched, Died) else dict(watched)
    faults = []
    for module, trial in (guilty or _descend(runner, model, "", bug)).items():
        inside = [node for node in nodes if module in node.scope or not module]
        faults.append(Fault(inside, trial, inside, minimal=len(inside) == 1, module=module))
    return faults


def _descend(runner: Runner, model: HasModules, module: str, bug: Verdict) -> dict[str, Verdict]:
    guilty: dict[str, Verdict] = {}
    for name in model.called_by(module):
        tell(f"trying {name} alone")
        if (trial := runner.trial(model.part(name))).shows(bug):
            guilty |= _descend(runner, model, name, trial)
    return guilty or {module: bug}


def without_artefacts(
    runner: Runner, model: HasModules, faults: Sequence[Fault], bug: Verdict
) -> list[Fault]:
    """A backend may refuse a piece for its form alone, with a crash that the model itself never has."""
    doubtful = [each for each in faults[1:] if each.trial.outcome == "crash" and not each.trial.shows(bug)]
    alone = [
        runner.trial(model.part(module))
        if (module := module_of(each.nodes)) and model.has_module(module)
        else None
        for each in doubtful
    ]

    def is_artefact(fault: Fault) -> bool:
        alike = [
            (each, trial)
            for each, trial in zip(doubtful, alone, strict=True)
            if each.trial.shows(fault.trial)
        ]
        if any(each is fault and trial and trial.shows(fault.trial) for each, trial in alike):
            return False
        kinds = {each.ops for each, _ in alike}
        return len(kinds) > 2 or any(trial and trial.outcome in ("clean", "skipped") for _, trial in alike)

    return [each for each in faults if each not in doubtful or not is_artefact(each)]


# Divide a graph into regions, and shrink a failing one until no operation can be removed.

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


# Shrink a failing set of operations to one from which none can be removed.

MOST_TO_THIN = 40  # past this, removing operations one at a time costs more than it tells


def shrink(pieces: Pieces, nodes: Sequence[Node], likely: Sequence[Node] = ()) -> list[Node]:
    """`nodes` must fail on their own. Only a set that was built, and failed in the same way, is kept."""
    bug = pieces.trial(nodes)
    if alone := pieces.first(([node] for node in likely), lambda trial: trial.shows(bug)):
        return alone
    nodes = list(nodes)
    for strategy in (drop_tail, drop_bystanders, drop_head, drop_one_at_a_time):
        tell(f"shrinking {len(nodes)} operations")
        nodes = strategy(pieces, nodes, bug)
    return nodes


def drop_tail(pieces: Pieces, nodes: list[Node], bug: Verdict) -> list[Node]:
    ends = [end for end in range(1, len(nodes)) if _judgeable(pieces, nodes[:end])]
    found = bisect_left(ends, True, key=lambda end: pieces.trial(nodes[:end]).shows(bug))
    return nodes[: ends[found]] if found < len(ends) else nodes


def drop_head(pieces: Pieces, nodes: list[Node], bug: Verdict) -> list[Node]:
    starts = [start for start in range(len(nodes) - 1, 0, -1) if _judgeable(pieces, nodes[:start])]
    found = bisect_left(starts, True, key=lambda start: pieces.trial(nodes[start:]).shows(bug))
    return nodes[starts[found] :] if found < len(starts) else nodes


def drop_bystanders(pieces: Pieces, nodes: list[Node], bug: Verdict) -> list[Node]:
    """Keep only what the last operation depends on."""
    fewer = needed(nodes, (), always=lambda node: node is nodes[-1])
    return fewer if pieces.trial(fewer).shows(bug) else nodes


def drop_one_at_a_time(pieces: Pieces, nodes: list[Node], bug: Verdict) -> list[Node]:
    start = 0
    while 1 < len(nodes) <= MOST_TO_THIN:
        # Go on from the last removal: the operations before it were just found to be needed.
        order = [*range(start, len(nodes)), *range(start)]
        fewer = pieces.first((nodes[:at] + nodes[at + 1 :] for at in order), lambda trial: trial.shows(bug))
        if not fewer:
            break
        start = next(at for at, node in enumerate(nodes) if node not in fewer) % len(fewer)
        nodes = fewer
    return nodes


def _judgeable(pieces: Pieces, nodes: list[Node]) -> bool:
    return all(map(pieces.graph.can_judge, pieces.wiring.outputs_of(nodes)))
