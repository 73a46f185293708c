"""The first build of a diagnosis, and the words and rows that every kind of diagnosis shares."""

from dataclasses import replace
from typing import Any

from firstbad.diagnosis.coverage import coverage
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
    "other": "could not be judged, since another failure came first",
    "skipped": "did not run",
}


def untouched(lab: Lab, model: Model) -> Trial:
    def work() -> Trial:
        return replace(judge(model, lab.backend), remarks=tuple(model.remarks))

    (result,) = lab.attempt([work], full=True)
    return death(result) if isinstance(result, Died) else result


def verdict_of(request: Request, model: Model, lab: Lab, verdict: Trial, subject: str) -> Diagnosis:
    which = f" on call {verdict.call + 1}" if verdict.call and verdict.outcome != "clean" else ""
    whole = Reading(verdict.excess if verdict.comparison else None)
    covered = [coverage(request, model, lab.backend, verdict)] if verdict.outcome == "clean" else []
    was_judged = verdict.outcome not in ("skipped", "other")
    return Diagnosis(
        verdict.outcome,
        f"{subject} {SAYS[verdict.outcome]}{which}: {verdict.detail.rstrip('.!')}.",
        model=request.label,
        backend=lab.backend.name,
        settings=_settings(request, lab.backend),
        detail=verdict.detail,
        error=verdict.error,
        rounding=verdict.comparison.rounding if verdict.comparison else None,
        rows=[row(None, "the whole model", None, whole, verdict.outcome)] if was_judged else [],
        versions=imported_versions(),
        notes=[*model.notes(), *verdict.remarks, *notes_on_digits(request, model, verdict), *covered],
    )


def _settings(request: Request, backend: Backend) -> dict[str, Any]:
    """Those that are plain data. A setting such as a set of torch's dtypes is in repro.py alone."""
    given = {name: getattr(backend, name, None) for name in ("steps", "cache")}
    given["dtype"] = request.dtype
    options = {} if backend.name == "custom" else getattr(backend, "options", {})  # its recipe holds them
    given["options"] = {name: x for name, x in options.items() if isinstance(x, int | float | str)}
    return {name: value for name, value in given.items() if value}


def row(module: str | None, op: str, source: str | None, reading: Reading, outcome: str) -> dict[str, Any]:
    place = {"module": module, "operation": op, "source": shorten(source) if source else None}
    return {**place, "made": reading.made, "inherited": reading.inherited, "outcome": outcome}
