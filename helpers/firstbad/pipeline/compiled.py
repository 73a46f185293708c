"""The diagnosis of a backend that compiles or exports: verdict, culprits, stage, repro and workaround."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from firstbad.diagnosis import Diagnosis
from firstbad.judge.compare import Comparison
from firstbad.judge.outcomes import CLEARLY_WRONG, Verdict, shorten
from firstbad.pipeline.remedy import stage_of, work_around
from firstbad.pipeline.verdict import Method, row
from firstbad.records import BUG_SHOWED, Culprit, Repro
from firstbad.search.contracts import Node, Problem, module_of
from firstbad.search.locate import Fault, Reading, Search, ending_at_choices, observe, regions
from firstbad.search.repro import write_repro
from firstbad.search.trials import Piece, Pieces, Trial
from firstbad.workers import Died, tell

MOST_OPS = 12
LIMIT_WHILE_SEEKING_A_HANG = 60  # seconds for a part of the model, unless the user sets a limit
ONLY_SLOW = "No part of the model hangs by itself, so it may only be slow. Raise --timeout."
PATIENCE = 3  # times the limit. What finishes in that is slow, and does not hang


class Compiled(Method):
    """This much serves an .onnx file. `CompiledTorch` adds what only a model with modules has."""

    pieces: Pieces
    faults: list[Fault]

    def judge(self) -> Diagnosis:
        tell("building the model")
        self.verdict, notes = self.first_build()
        comparison = self.verdict.comparison
        if comparison and comparison.close_call and self._hides_a_fault():
            self.verdict = Verdict("wrong", comparison.close_call)
        if self.verdict.outcome == "wrong":
            self.model.check_repeats()
        title = self.runner.backend.title
        found = self.in_words(f"On {title}, the file" if self.request.reference is not None else title)
        return replace(found, notes=[*found.notes, *notes])

    def first_build(self) -> tuple[Verdict, list[str]]:
        return self.runner.trial(self.model, full=True), []

    def _hides_a_fault(self) -> bool:
        """A near tie can explain a large difference, and hide a fault in it. Replay tells them apart."""
        tell("telling a near tie from a fault")
        pieces = Pieces(self.runner, self.model.graph(0, self.runner.backend))
        groups = ending_at_choices(regions(pieces.graph.nodes, pieces.wiring), pieces.wiring)
        readings = zip(groups, observe(pieces, groups), strict=True)
        suspects = [group for group, reading in readings if (reading.made or 0) > 1]
        return bool(pieces.first(suspects, lambda trial: trial.excess > CLEARLY_WRONG))

    def locate(self, found: Diagnosis) -> Diagnosis:
        if self.verdict.hung and not self.request.timeout:
            self.runner.limit_of_a_part = LIMIT_WHILE_SEEKING_A_HANG
        if whole := self.outside_the_operations(found):
            self.is_settled = True
            return whole
        search = Search(self.pieces)
        search.run(self.verdict)
        real = self.without_artefacts(search.faults)
        faults = real or self.guilty_modules()
        self.faults = sorted(faults, key=lambda fault: fault.nodes[-1].index if fault.nodes else 0)
        if self.verdict.hung and not self._really_hangs(self.faults[0]):
            self.is_settled = True
            summary = f"The build did not finish in {self.runner.limit:g} s. {ONLY_SLOW}"
            return replace(found, outcome="error", summary=summary, rows=[])
        notes = list(found.notes)
        if real and len(real) == len(search.faults) and search.unexplained:
            rest = search.unexplained.detail
            notes.append(f"The model still fails without these operations, and that was not located: {rest}")
        self.culprits = self.sharpened(list(map(_culprit, self.faults)), notes)
        rows = _rows(search, self.faults) or found.rows
        if self.verdict.in_backward and self.verdict.comparison:
            rows = _both_ways(search, self.faults, self.verdict.comparison)
        return replace(found, culprits=_once_each(self.culprits), rows=rows, notes=list(dict.fromkeys(notes)))

    def outside_the_operations(self, found: Diagnosis) -> Diagnosis | None:
        """The whole diagnosis, if no search of the operations would explain the failure."""
        tell("recording the model's operations")
        self.pieces = Pieces(self.runner, self.model.graph(self.verdict.call, self.runner.backend))
        return None

    def without_artefacts(self, faults: list[Fault]) -> list[Fault]:
        """A backend may refuse a piece for its form alone, with a crash that the model itself never has."""
        return [each for each in faults if not (self.verdict.ran_through and each.trial.outcome == "crash")]

    def guilty_modules(self) -> list[Fault]:
        nodes = self.pieces.graph.nodes
        return [Fault(nodes, self.verdict, nodes, minimal=len(nodes) == 1, module="")]

    def sharpened(self, culprits: list[Culprit], notes: list[str]) -> list[Culprit]:
        return culprits

    def subject_of(self, fault: Fault) -> Problem | Piece:
        """The least that shows it."""
        if fault.module is None and self.pieces.trial(fault.nodes).shows(fault.trial):
            return self.pieces.of(fault.nodes)
        return self.model.part(fault.module) if fault.module else self.model

    def _really_hangs(self, fault: Fault) -> bool:
        """Shrinking a build that is only slow ends at a part that takes just over the limit."""
        tell("giving the culprit more time")
        subject, runner = self.subject_of(fault), self.runner
        limit = runner.limit if subject is self.model else runner.limit_of_a_part
        (result,) = runner.pool.run([Trial(subject, runner.backend).run], PATIENCE * limit)
        return isinstance(result, Died) or result.outcome in BUG_SHOWED

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        alike = [fault for fault in self.faults if fault.trial.outcome == self.verdict.outcome]
        return write_repro(self.pieces, (alike or self.faults)[0], meanwhile)

    def remedy(self, found: Diagnosis) -> Diagnosis:
        kinds = {fault.ops: fault for fault in reversed(self.faults)}
        stages = {
            ops: stage_of(self.runner, subject := self.subject_of(fault), fault.trial, subject is self.model)
            for ops, fault in kinds.items()
        }
        pairs = zip(self.culprits, self.faults, strict=True)
        found = replace(
            found, culprits=_once_each([replace(x, stage=x.stage or stages[y.ops]) for x, y in pairs])
        )
        return replace(found, workaround=work_around(self.pieces, self.model, self.faults, found.stage))


def _once_each(culprits: Sequence[Culprit]) -> list[Culprit]:
    """A line in a loop is one culprit, however often it runs."""
    first: dict[Any, Culprit] = {}
    for each in culprits:
        first.setdefault((each.module, each.source or id(each), tuple(each.ops), each.outcome), each)
    return list(first.values())


def _module(fault: Fault) -> str | None:
    is_unnamed = not any(node.scope for node in fault.nodes)
    return module_of(fault.nodes) if fault.module is None or (fault.nodes and is_unnamed) else fault.module


def _culprit(fault: Fault) -> Culprit:
    working = [node for node in fault.nodes if not node.is_view] or fault.nodes
    ops = [node.op for node in (fault.nodes if len(fault.nodes) <= MOST_OPS else working)]
    # Each module that a guilty one calls was cleared, so their lines are innocent.
    own = [node for node in working if fault.module is None or (module_of([node]) or "") == fault.module]
    lines = Counter((node.source, node.code) for node in reversed(own) if node.source)
    # Where only the module is proven, any one of its lines may be innocent.
    is_proven = len(lines) == 1 or (lines and fault.module is None)
    source, code = lines.most_common(1)[0][0] if is_proven else (None, "")
    return Culprit(
        _module(fault),
        list(dict.fromkeys(ops))[:MOST_OPS],
        shorten(source) if source else None,
        code,
        fault.trial.outcome,
        re.sub(r"^\S+#\d+ ", "their result ", fault.trial.detail),
        minimal=fault.minimal and len(set(ops)) <= MOST_OPS and len(working) <= 2 * MOST_OPS,
        in_backward=fault.trial.in_backward,
    )


def _rows(search: Search, faults: Sequence[Fault]) -> list[dict[str, Any]]:
    """One row for each region, and for each operation in a guilty one."""
    guilty = {node: fault for fault in faults for node in fault.nodes if fault.module is None}
    rows = []
    for region in search.regions if guilty else ():
        whole = search.readings.get(tuple(region), Reading())
        if not any(node in guilty for node in region):
            rows.append(row(module_of(region), _ops_in_words(region), region[-1].source, whole, ""))
            continue
        is_downstream = False
        for node in region:
            own, fault = search.readings.get((node,), Reading()), guilty.get(node)
            # Taps on each operation stop a fusion, so the culprits' own build is the measure of their error.
            made = fault.trial.excess or None if fault and node is fault.nodes[-1] else own.made
            inherited = max(
                (each for each in (own.inherited, whole.inherited) if each is not None), default=None
            )
            if is_downstream and (inherited or 0) <= 1:
                inherited = None  # the taps hid the fault, so nothing is known of what it passed on
            is_downstream |= bool(fault and node is fault.nodes[-1])
            outcome = fault.trial.outcome if fault else ""
            rows.append(row(module_of([node]), node.op, node.source, Reading(made, inherited), outcome))
    return rows


def _both_ways(search: Search, faults: Sequence[Fault], whole: Comparison) -> list[dict[str, Any]]:
    """Each region on the way forward, and then on the way back, with the error that its weights inherit."""
    guilty = {node: fault for fault in faults for node in fault.nodes}
    forward, backward = [], []
    for region in search.regions:
        for _, run in groupby(region, key=lambda node: id(guilty.get(node))):
            nodes = list(run)
            fault = guilty.get(nodes[0])
            alone = fault.trial if fault else search.pieces.runner.earlier(search.pieces.of(nodes))
            made = alone.comparison if alone else None
            own = [whole.gradients[x] for node in nodes for x in node.gradients if x in whole.gradients]
            module, ops, source = module_of(nodes), _ops_in_words(nodes), nodes[-1].source
            forward.append(row(module, ops, source, Reading(made.forward if made else None, None), ""))
            reading = Reading(
                max(made.gradients.values(), default=None) if made else None, max(own, default=None)
            )
            backward.append(
                row(module, f"backward of {ops}", source, reading, fault.trial.outcome if fault else "")
            )
    return forward + backward[::-1]


def _ops_in_words(nodes: Sequence[Node]) -> str:
    return nodes[0].op if len(nodes) == 1 else f"{len(nodes)} operations"
