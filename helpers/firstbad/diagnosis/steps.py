"""A diagnosis from start to end. This runs in a process of its own."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from firstbad.diagnosis.request import Request
from firstbad.diagnosis.result import Diagnosis
from firstbad.locate.graph import Model, Node, module_of
from firstbad.locate.isolate import Died, Tell, can_fork
from firstbad.locate.lab import Bench, Lab, death, judge
from firstbad.locate.modules import guilty_modules
from firstbad.locate.observe import Reading, observe
from firstbad.locate.regions import regions
from firstbad.locate.remedy import stage_of, work_around, write_repro
from firstbad.locate.search import Fault, Search
from firstbad.locate.sources import shorten
from firstbad.locate.trial import CLEARLY_WRONG, Trial
from firstbad.records import Culprit, Workaround
from firstbad.versions import imported_versions

MOST_OPS = 12


def work_out(request: Request, tell: Tell) -> Diagnosis:
    """`tell` gets words on the progress, and the diagnosis so far."""
    tell("loading the model")
    model, lab = request.load(), Lab(request.backend, tell)
    if can_fork():
        tempfile.tempdir = request.scratch
    tell("running the reference")
    model.check_reference()
    tell("building the model")
    lab.backend.warm_up()
    verdict = _untouched(lab, model)
    if verdict.comparison and verdict.comparison.close_call and _hides_a_fault(lab, model):
        verdict = Trial("wrong", verdict.comparison.close_call)
    if verdict.outcome == "wrong":
        model.check_repeats()
    diagnosis = Diagnosis(
        verdict.outcome,
        _summary(lab.backend.title, verdict),
        model=request.label,
        backend=lab.backend.name,
        detail=verdict.detail,
        error=verdict.error,
        rounding=verdict.comparison.rounding if verdict.comparison else None,
        full_builds=lab.full_builds,
        builds=lab.builds,
        rows=[
            _row(
                None,
                "the whole model",
                None,
                Reading(verdict.excess if verdict.comparison else None),
                verdict.outcome,
            )
        ],
        versions=imported_versions(),
        notes=model.notes(),
    )
    if verdict.outcome == "clean":
        return diagnosis
    tell(diagnosis)
    for diagnosis in _investigate(request, model, lab, verdict, diagnosis):  # noqa: B020
        diagnosis = replace(diagnosis, full_builds=lab.full_builds, builds=lab.builds)
        tell(diagnosis)
    return diagnosis


def _untouched(lab: Lab, model: Model) -> Trial:
    def work() -> Trial:
        trial = judge(model, lab.backend)
        if trial.outcome == "clean":
            lab.backend.check_ran()
        return trial

    (result,) = lab.attempt([work], full=True)
    return death(result) if isinstance(result, Died) else result


def _hides_a_fault(lab: Lab, model: Model) -> bool:
    """A near tie can explain a large difference, and a fault may lie within it. Replay tells them apart."""
    lab.say("telling a near tie from a fault")
    bench = Bench(lab, model.graph(0))
    groups = regions(bench.graph.nodes, bench.wiring)
    suspects = [
        group
        for group, reading in zip(groups, observe(bench, groups), strict=True)
        if (reading.made or 0) > 1
    ]
    return bool(bench.first(suspects, lambda trial: trial.excess > CLEARLY_WRONG))


def _summary(title: str, verdict: Trial) -> str:
    says = {"clean": "agrees with the reference", "wrong": "gives a wrong result", "crash": "crashes"}
    which = f" on call {verdict.call + 1}" if verdict.call and verdict.outcome != "clean" else ""
    return f"{title} {says[verdict.outcome]}{which}: {verdict.detail.rstrip('.')}."


def _investigate(
    request: Request, model: Model, lab: Lab, verdict: Trial, found: Diagnosis
) -> Iterator[Diagnosis]:
    lab.say("recording the model's operations")
    bench = Bench(lab, model.graph(verdict.call))
    search = Search(bench)
    search.run(verdict)
    faults = search.faults or guilty_modules(lab, model, bench.graph.nodes, verdict)
    faults = sorted(faults, key=lambda fault: fault.nodes[-1].index if fault.nodes else 0)
    notes = list(found.notes)
    if search.faults and search.unexplained:
        rest = search.unexplained.detail
        notes.append(f"The model still fails without these operations, and that was not located: {rest}")
    found = replace(
        found, culprits=list(map(_culprit, faults)), rows=_rows(search, faults) or found.rows, notes=notes
    )
    yield found
    if request.locate_only:
        return

    kinds = {tuple(node.op for node in fault.nodes): fault for fault in reversed(faults)}
    stages = {kind: stage_of(bench, model, fault) for kind, fault in kinds.items()}
    each = [stages[tuple(node.op for node in fault.nodes)] for fault in faults]
    found = replace(
        found, culprits=[replace(c, stage=stage) for c, stage in zip(found.culprits, each, strict=True)]
    )
    yield found
    main = next((fault for fault in faults if fault.trial.outcome == verdict.outcome), faults[0])
    found = replace(found, repro=write_repro(bench, main))
    if not found.repro:
        found.notes.append("No repro.py was written: the bug did not show without the model's own code.")
    yield found
    if proven := work_around(bench, model, faults, found.stage):
        sentence, variant, proof = proven
        yield replace(
            found, workaround=Workaround(variant.recipe(model.is_dynamic), True, sentence, proof.error)
        )
    else:
        yield replace(found, notes=[*found.notes, "No workaround was found."])


def _module(fault: Fault) -> str | None:
    is_unnamed = not any(node.scope for node in fault.nodes)
    return module_of(fault.nodes) if fault.module is None or (fault.nodes and is_unnamed) else fault.module


def _culprit(fault: Fault) -> Culprit:
    working = [node for node in fault.nodes if not node.is_view] or fault.nodes
    ops = [node.op for node in (fault.nodes if len(fault.nodes) <= MOST_OPS else working)]
    lines = Counter((node.source, node.code) for node in reversed(working) if node.source)
    source, code = lines.most_common(1)[0][0] if lines else (None, "")
    return Culprit(
        _module(fault),
        list(dict.fromkeys(ops))[:MOST_OPS],
        shorten(source) if source else None,
        code,
        fault.trial.outcome,
        re.sub(r"^\S+#\d+ ", "their result ", fault.trial.detail),
        minimal=fault.minimal and len(set(ops)) <= MOST_OPS and len(working) <= 2 * MOST_OPS,
    )


def _rows(search: Search, faults: Sequence[Fault]) -> list[dict[str, Any]]:
    """One row for each region, and for each operation in a guilty one."""
    guilty = {node: fault for fault in faults for node in fault.nodes if fault.module is None}
    rows = []
    for region in search.regions if guilty else ():
        whole = search.readings.get(tuple(region), Reading())
        if not any(node in guilty for node in region):
            rows.append(_row(module_of(region), _ops_in_words(region), region[-1].source, whole, ""))
            continue
        for node in region:
            own, fault = search.readings.get((node,), Reading()), guilty.get(node)
            # Taps on each operation stop a fusion, so the culprits' own build is the measure of their error.
            made = fault.trial.excess or None if fault and node is fault.nodes[-1] else own.made
            inherited = max(
                (each for each in (own.inherited, whole.inherited) if each is not None), default=None
            )
            outcome = fault.trial.outcome if fault else ""
            rows.append(_row(module_of([node]), node.op, node.source, Reading(made, inherited), outcome))
    return rows


def _ops_in_words(nodes: Sequence[Node]) -> str:
    return nodes[0].op if len(nodes) == 1 else f"{len(nodes)} operations"


def _row(module: str | None, op: str, source: str | None, reading: Reading, outcome: str) -> dict[str, Any]:
    place = {"module": module, "operation": op, "source": shorten(source) if source else None}
    return {**place, "made": reading.made, "inherited": reading.inherited, "outcome": outcome}
