"""The fallback, for bugs that need the model's own modules or Python: name the module, if not the line."""

from collections.abc import Sequence

from firstbad.locate.graph import Model, Node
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
