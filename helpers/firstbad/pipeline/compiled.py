"""The diagnosis of a backend that compiles or exports: verdict, culprits, stage, repro and workaround."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from firstbad.diagnosis import Diagnosis
from firstbad.judge.outcomes import CLEARLY_WRONG, Trial, shorten
from firstbad.pipeline.causes import NEXT_STEP, OF_DATA, branch_on_a_size, innermost_line
from firstbad.pipeline.remedy import pasted, stage_of, work_around
from firstbad.pipeline.request import Request
from firstbad.pipeline.verdict import row, untouched, verdict_of
from firstbad.records import BUG_SHOWED, Culprit
from firstbad.search.contracts import Model, Node, module_of
from firstbad.search.locate import (
    Fault,
    Reading,
    Search,
    ending_at_choices,
    guilty_modules,
    observe,
    regions,
    without_artefacts,
)
from firstbad.search.repro import write_repro
from firstbad.search.trials import Bench, Lab
from firstbad.workers import Died

MOST_OPS = 12
LACKS = {
    "repro": "No repro.py was written: the bug did not show without the model's own code.",
    "workaround": "No workaround was found.",
}


def investigate(request: Request, model: Model, lab: Lab) -> Iterator[Diagnosis]:
    """Yields the diagnosis each time that it has grown."""
    lab.say("building the model")
    notes: list[str] = []
    if request.is_file:
        verdict = untouched(lab, model)
    else:
        from firstbad.pipeline.as_compiled import judge_as_compiled

        verdict = judge_as_compiled(lab, model, request.backend_is_named)
    if verdict.outcome == "skipped" and not request.is_file and (rest := lab.backend.without_the_engine()):
        lab.say("judging the export by itself")
        if (export := lab.trial(lambda: model, rest, full=True)).outcome == "wrong":
            notes = [f"This is the export's result on ONNX Runtime. {verdict.detail}"]
            lab.backend, verdict = rest, export
        elif export.outcome == "clean":
            notes = ["The same ONNX is right on ONNX Runtime, which says nothing of the engine's numbers."]
    if verdict.comparison and verdict.comparison.close_call and _hides_a_fault(lab, model):
        verdict = Trial("wrong", verdict.comparison.close_call)
    if verdict.outcome == "wrong":
        model.check_repeats()
    subject = f"On {lab.backend.title}, the file" if request.reference else lab.backend.title
    found = verdict_of(request, model, lab, verdict, subject)
    yield (found := replace(found, notes=[*found.notes, *notes]))
    if verdict.outcome not in BUG_SHOWED:
        return
    if request.causes and (whole := request.causes.outside_the_operations(lab, model, verdict, found)):
        yield whole
        return
    yield from _explain(request, model, lab, verdict, found)


def _hides_a_fault(lab: Lab, model: Model) -> bool:
    """A near tie can explain a large difference, and a fault may lie within it. Replay tells them apart."""
    lab.say("telling a near tie from a fault")
    bench = Bench(lab, model.graph(0, lab.backend))
    groups = ending_at_choices(regions(bench.graph.nodes, bench.wiring), bench.wiring)
    suspects = [
        group
        for group, reading in zip(groups, observe(bench, groups), strict=True)
        if (reading.made or 0) > 1
    ]
    return bool(bench.first(suspects, lambda trial: trial.excess > CLEARLY_WRONG))


def _explain(
    request: Request, model: Model, lab: Lab, verdict: Trial, found: Diagnosis
) -> Iterator[Diagnosis]:
    lab.say("recording the model's operations")
    bench = Bench(lab, model.graph(verdict.call, lab.backend))
    if not request.is_file and (branch := branch_on_a_size(lab, model, bench.graph.nodes, verdict)):
        yield replace(found, culprits=[branch], notes=[*found.notes, NEXT_STEP])
        return
    search = Search(bench)
    search.run(verdict)
    real = without_artefacts(lab, model, search.faults, verdict)
    faults = real or guilty_modules(lab, model, bench.graph.nodes, verdict)
    faults = sorted(faults, key=lambda fault: fault.nodes[-1].index if fault.nodes else 0)
    notes = list(found.notes)
    if real and len(real) == len(search.faults) and search.unexplained:
        rest = search.unexplained.detail
        notes.append(f"The model still fails without these operations, and that was not located: {rest}")
    culprits = list(map(_culprit, faults))
    line = verdict.failure and innermost_line(verdict.failure, bench.graph.nodes)
    if line and all(each.source != shorten(line[0]) for each in culprits):
        notes.append(f"The model's innermost line in the traceback is {shorten(line[0])}: {line[1]}")
    kernels = request.causes.lying_kernels(lab, model, faults, verdict) if request.causes else ()
    for at, kernel in enumerate(kernels):
        if kernel:
            culprits[at] = replace(kernel, outcome=culprits[at].outcome)
            notes.append(f"Mend the fake kernel of {kernel.ops[0]}: {kernel.detail}.")
    found = replace(
        found,
        culprits=_once_each(culprits),
        rows=_rows(search, faults) or found.rows,
        notes=list(dict.fromkeys(notes)),
    )
    yield found
    if request.locate_only:
        return

    kinds = {tuple(node.op for node in fault.nodes): fault for fault in reversed(faults)}
    stages = {kind: stage_of(bench, model, fault) for kind, fault in kinds.items()}
    each = [stages[tuple(node.op for node in fault.nodes)] for fault in faults]
    staged = [replace(x, stage=x.stage or stage) for x, stage in zip(culprits, each, strict=True)]
    found = replace(found, culprits=_once_each(staged))
    yield found
    main = next((fault for fault in faults if fault.trial.outcome == verdict.outcome), faults[0])
    results = lab.meanwhile(
        lambda: write_repro(bench, main),
        lambda: work_around(bench, model, faults, found.stage, partial(pasted, model)),
    )
    for (name, lack), result in zip(LACKS.items(), results, strict=True):
        if isinstance(result, Died):
            found = replace(found, notes=[*found.notes, f"The search for a {name} died ({result.cause})."])
        else:
            found = replace(found, **{name: result}, notes=[*found.notes, *[lack] * (not result)])
    if not found.workaround and OF_DATA.search(verdict.detail):
        found = replace(found, notes=[*found.notes, NEXT_STEP])
    yield found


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


def _ops_in_words(nodes: Sequence[Node]) -> str:
    return nodes[0].op if len(nodes) == 1 else f"{len(nodes)} operations"
