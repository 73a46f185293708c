"""Trials on the model's own modules: for bugs that need its Python, and for those that cutting invents."""

from collections.abc import Sequence

from firstbad.locate.graph import Model, Node, module_of
from firstbad.locate.isolate import Died
from firstbad.locate.lab import Lab
from firstbad.locate.search import Fault
from firstbad.locate.trial import Trial


def guilty_modules(lab: Lab, model: Model, nodes: Sequence[Node], bug: Trial) -> list[Fault]:
    """The smallest modules that are proven guilty. At worst, that is the whole model."""
    guilty = {}
    if bug.outcome == "wrong":
        lab.say("watching the model's own modules")
        (watched,) = lab.attempt([lambda: model.watch_modules(lab.backend)], full=True)
        guilty = {} if isinstance(watched, Died) else dict(watched)
    faults = []
    for module, trial in (guilty or _descend(lab, model, "", bug)).items():
        inside = [node for node in nodes if module in node.scope or not module]
        faults.append(Fault(inside, trial, inside, minimal=len(inside) == 1, module=module))
    return faults


def _descend(lab: Lab, model: Model, module: str, bug: Trial) -> dict[str, Trial]:
    guilty: dict[str, Trial] = {}
    for name in model.called_by(module):
        lab.say(f"trying {name} alone")
        if (trial := lab.trial(model.part(name))).shows(bug):
            guilty |= _descend(lab, model, name, trial)
    return guilty or {module: bug}


def without_artefacts(lab: Lab, model: Model, faults: Sequence[Fault], bug: Trial) -> list[Fault]:
    """A backend may refuse a piece for its form alone, with a crash that the model itself never has."""
    if bug.ran_through:
        return [each for each in faults if each.trial.outcome != "crash"]
    doubtful = [each for each in faults[1:] if each.trial.outcome == "crash" and not each.trial.shows(bug)]
    alone = [
        lab.trial(model.part(module))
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
        kinds = {tuple(node.op for node in each.nodes) for each, _ in alike}
        return len(kinds) > 2 or any(trial and trial.outcome in ("clean", "skipped") for _, trial in alike)

    return [each for each in faults if each not in doubtful or not is_artefact(each)]
