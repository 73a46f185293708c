"""Once the faults are known: the stage at which they enter, and a workaround."""

from collections.abc import Callable, Sequence

from firstbad.locate.backend import Backend, Suspects
from firstbad.locate.graph import Model, module_of
from firstbad.locate.lab import Bench, Lab
from firstbad.locate.search import Fault
from firstbad.records import Workaround

MOST_FULL_PROOFS = 6
NO_FAULT_SEEN = ("clean", "skipped")


def stage_of(bench: Bench, model: Model, fault: Fault) -> str | None:
    lab = bench.lab
    lab.say("finding the stage")
    stands_alone = fault.module is None and bench.trial(fault.nodes).shows(fault.trial)
    make = bench.maker(fault.nodes) if stands_alone else model.part(fault.module or "")
    undecided: list[str] = []
    for stage, variant in lab.backend.stages():
        trial = lab.trial(make, variant, full=not stands_alone and not fault.module)
        if trial.shows(fault.trial):
            return " or ".join([*undecided, stage])
        # A later stage that passes clears the earlier ones. One that fails in another way clears nothing.
        passes = trial.outcome == "clean" or (trial.outcome, fault.trial.outcome) == ("skipped", "crash")
        undecided = [] if passes else [*undecided, stage]
    return " or ".join([*undecided, lab.backend.last_stage]) if lab.backend.last_stage else None


def work_around(
    bench: Bench,
    model: Model,
    faults: Sequence[Fault],
    stage: str | None,
    pasted: Callable[[Backend], Backend],
) -> Workaround | None:
    """The first of the backend's suggestions that makes the whole model `clean`.

    `pasted` turns a suggestion into the very text that the user is given.
    """
    lab = bench.lab
    kinds = {tuple(node.op for node in fault.nodes): fault for fault in faults if fault.module is None}
    small = [bench.maker(fault.shown_by) for fault in kinds.values()]

    def mended_by(variant: Backend) -> bool:
        return all(lab.trial(make, variant).outcome in NO_FAULT_SEEN for make in small)

    modules = [module_of(fault.nodes) if fault.module is None else fault.module for fault in faults]
    suspects = Suspects(
        stage=stage,
        modules=tuple(dict.fromkeys(name for name in modules if name is not None and model.has_module(name))),
        has_children=any(len(node.scope) > 1 for node in bench.graph.nodes),
        lowered=tuple(
            dict.fromkeys(op for fault in faults for node in fault.nodes for op in (node.op, *node.lowered))
        ),
        values=tuple(value for fault in faults for node in fault.nodes for value in node.makes),
        mended_by=mended_by,
    )
    lab.say("looking for a workaround")
    for _, (sentence, variant) in zip(
        range(MOST_FULL_PROOFS), lab.backend.workarounds(suspects), strict=False
    ):
        lab.say("proving a workaround on the whole model")
        code = pasted(variant)
        proof = lab.trial(lambda: model, code, full=True)
        if (
            proof.outcome == "clean"
            or proof.outcome == "skipped"
            and _is_sound_so_far(lab, model, variant, faults)
        ):
            return Workaround(code.recipe(model.is_dynamic), proof.outcome == "clean", sentence, proof.error)
    return None


def _is_sound_so_far(lab: Lab, model: Model, variant: Backend, faults: Sequence[Fault]) -> bool:
    """With nothing to run on, the most that can be shown is that a crash is gone and the rest is right."""
    rest = variant.without_the_engine()
    crashes = all(fault.trial.outcome == "crash" for fault in faults)
    return bool(rest and crashes and lab.trial(lambda: model, rest, full=True).outcome == "clean")
