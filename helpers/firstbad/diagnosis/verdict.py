"""The first build of a diagnosis, and the words and rows that every kind of diagnosis shares."""

from dataclasses import replace
from typing import Any

from firstbad.diagnosis.digits import notes_on_digits
from firstbad.diagnosis.request import Request
from firstbad.diagnosis.result import Diagnosis
from firstbad.locate.backend import Backend
from firstbad.locate.graph import Model
from firstbad.locate.isolate import Died
from firstbad.locate.lab import Lab, death, judge
from firstbad.locate.observe import Reading
from firstbad.locate.sources import shorten
from firstbad.locate.trial import Trial
from firstbad.versions import imported_versions

SAYS = {
    "clean": "agrees with the reference",
    "wrong": "gives a wrong result",
    "crash": "crashes",
    "skipped": "did not run",
}


def untouched(lab: Lab, model: Model) -> Trial:
    def work() -> Trial:
        trial = judge(model, lab.backend)
        if trial.outcome == "clean":
            lab.backend.check_ran()
        return replace(trial, remarks=tuple(model.remarks))

    (result,) = lab.attempt([work], full=True)
    return death(result) if isinstance(result, Died) else result


def verdict_of(request: Request, model: Model, lab: Lab, verdict: Trial, subject: str) -> Diagnosis:
    which = f" on call {verdict.call + 1}" if verdict.call and verdict.outcome != "clean" else ""
    whole = Reading(verdict.excess if verdict.comparison else None)
    return Diagnosis(
        verdict.outcome,
        f"{subject} {SAYS[verdict.outcome]}{which}: {verdict.detail.rstrip('.!')}.",
        model=request.label,
        backend=lab.backend.name,
        settings=_settings(lab.backend),
        detail=verdict.detail,
        error=verdict.error,
        rounding=verdict.comparison.rounding if verdict.comparison else None,
        rows=[row(None, "the whole model", None, whole, verdict.outcome)] * (verdict.outcome != "skipped"),
        versions=imported_versions(),
        notes=[*model.notes(), *verdict.remarks, *notes_on_digits(request, model, verdict)],
    )


def _settings(backend: Backend) -> dict[str, Any]:
    """Those that are plain data. A setting such as a set of torch's dtypes is in repro.py alone."""
    given = {name: getattr(backend, name, None) for name in ("dtype", "steps", "cache")}
    options = getattr(backend, "options", {})
    given["options"] = {name: x for name, x in options.items() if isinstance(x, int | float | str)}
    return {name: value for name, value in given.items() if value}


def row(module: str | None, op: str, source: str | None, reading: Reading, outcome: str) -> dict[str, Any]:
    place = {"module": module, "operation": op, "source": shorten(source) if source else None}
    return {**place, "made": reading.made, "inherited": reading.inherited, "outcome": outcome}
