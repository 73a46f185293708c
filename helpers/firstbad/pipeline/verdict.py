"""The first build of a diagnosis, and the words for its outcome and for what it covers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from firstbad.backends.custom import in_words
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.expected import Leaves
from firstbad.judge.leaves import Gradient, SideEffect, as_array, dtype_name, is_array, parts
from firstbad.judge.outcomes import Verdict, shorten
from firstbad.pipeline.request import Request
from firstbad.records import Repro, imported_versions
from firstbad.search.contracts import Backend, Model
from firstbad.search.locate import Reading
from firstbad.search.trials import Runner

SAYS = {
    "clean": "agrees with the reference",
    "wrong": "gives a wrong result",
    "crash": "crashes",
    "other": "could not be judged, since another failure came first",
    "skipped": "did not run",
}


class Method:
    """How one kind of question is answered, stage by stage. The pipeline calls these in their order."""

    has_repros = True

    def __init__(self, request: Request, model: Any, runner: Runner) -> None:
        self.request, self.model, self.runner = request, model, runner
        self.verdict = Verdict("other")
        self.is_settled = False  # `locate` has said all that there is to say
        self.settings = ExitStack()  # hold for every build from then on

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.settings.close()

    def check_reference(self) -> Diagnosis | None:
        """A diagnosis if the model fails by itself, and a check finds where. Any other fault is raised."""
        if self.request.is_file:
            return self.model.check_reference()
        from firstbad.pipeline.causes import fails_in_eager
        from firstbad.torch_compat import eagers_random_numbers

        if self.model.mode.is_seeded and self.model.draws_random_numbers():
            self.settings.enter_context(eagers_random_numbers())
            self.model.is_random = True
        return fails_in_eager(self.request, self.model)

    def why_it_cannot_train(self) -> str:
        """Asked when gradients are judged only because the model is in train mode."""
        from firstbad.pipeline.causes import why_it_cannot_train

        return why_it_cannot_train(self.runner, self.model)

    def judge(self) -> Diagnosis:
        raise NotImplementedError

    def locate(self, found: Diagnosis) -> Diagnosis:
        return found

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        raise NotImplementedError

    def remedy(self, found: Diagnosis) -> Diagnosis:
        raise NotImplementedError

    def last_words(self, found: Diagnosis) -> list[str]:
        return [] if found.workaround else ["No workaround was found."]

    def in_words(self, subject: str) -> Diagnosis:
        return verdict_of(self.request, self.model, self.runner.backend, self.verdict, subject)


def verdict_of(request: Request, model: Model, backend: Backend, verdict: Verdict, subject: str) -> Diagnosis:
    which = f" on call {verdict.call + 1}" if verdict.call and verdict.outcome != "clean" else ""
    whole = Reading(verdict.excess if verdict.comparison else None)
    covered = [coverage(request, model, backend, verdict)] if verdict.outcome == "clean" else []
    says = "hangs" if verdict.hung else SAYS[verdict.outcome]
    says += " in its backward pass" if verdict.failure and verdict.in_backward else ""
    was_judged = verdict.outcome not in ("skipped", "other")
    return Diagnosis(
        verdict.outcome,
        f"{subject} {says}{which}: {verdict.detail.rstrip('.!')}.",
        model=request.label,
        backend=backend.name,
        settings=_settings(request, backend) | ({"gradients": True} if _has_gradients(model) else {}),
        detail=verdict.detail,
        error=verdict.error,
        rounding=verdict.comparison.rounding if verdict.comparison else None,
        rows=[row(None, "the whole model", None, whole, verdict.outcome)] if was_judged else [],
        versions=imported_versions(),
        notes=[*model.notes(), *verdict.remarks, *notes_on_digits(request, model, verdict), *covered],
    )


def _has_gradients(model: Any) -> bool:
    return hasattr(model, "mode") and model.mode.gradients


def _settings(request: Request, backend: Backend) -> dict[str, Any]:
    """Those that are plain data. A setting such as a set of torch's dtypes is in repro.py alone."""
    given = {name: getattr(backend, name, None) for name in ("steps", "cache")}
    given |= {"dtype": request.dtype, "budget": request.budget}
    options = {} if backend.name == "custom" else getattr(backend, "options", {})  # its recipe holds them
    given["options"] = {name: x for name, x in options.items() if isinstance(x, int | float | str)}
    return {name: value for name, value in given.items() if value}


def row(module: str | None, op: str, source: str | None, reading: Reading, outcome: str) -> dict[str, Any]:
    place = {"module": module, "operation": op, "source": shorten(source) if source else None}
    return {**place, "made": reading.made, "inherited": reading.inherited, "outcome": outcome}


# What a `clean` covers, and so what it does not.

MOST_LISTED = 6


def coverage(request: Request, model: Any, backend: Backend, verdict: Verdict) -> str:
    inputs = model.feeds if request.is_file else [call.tensors() for call in model.calls]
    if backend.name == "decode":
        scope = f"decoding from {_counted(len({id(call) for call in model.calls}), 'prompt')}"
    else:
        scope = _counted(len(inputs), "call")
    shapes = _listed(list(dict.fromkeys(map(_shapes, inputs))), "; ")
    settings = dict(getattr(backend, "options", {}))
    if backend.name == "decode" and not getattr(backend, "loop", None):
        settings["steps"] = getattr(backend, "steps", None)
    dtypes = request.dtype or " and ".join(_dtypes(model, inputs)) or "whole numbers"
    passes = "forward and backward" if _has_gradients(model) else "forward only"
    covered = f"This covers {scope} ({shapes}), in {dtypes}, with {in_words(settings)}, {passes}."
    return covered + _smallest(verdict)


def _smallest(verdict: Verdict) -> str:
    if not (verdict.comparison and (share := verdict.comparison.sensitivity)):
        return " No result has a size to measure a fault by: each is exact, or all zeros."
    if share >= 1:
        return " In some result, rounding would hide a fault as large as the values."
    return f" A fault of {share:.1e} of a result's size, throughout it, would have been seen."


def _shapes(inputs: Mapping[str, Any]) -> str:
    arrays = [part for _, part in parts(inputs, "") if is_array(part)]
    shapes = ["nested" if getattr(x, "is_nested", False) else "×".join(map(str, x.shape)) for x in arrays]
    return _listed([shape or "a scalar" for shape in shapes], ", ") or "no tensors"


def _dtypes(model: Any, inputs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those of floats, among the inputs and the results."""
    values = [x for each in (inputs[0], model.expected()[0].eager) for x in each.values() if is_array(x)]
    return sorted({name for name in map(dtype_name, values) if "float" in name or "complex" in name})


def _listed(items: Sequence[str], separator: str) -> str:
    more = [f"and {len(items) - MOST_LISTED} more"] if len(items) > MOST_LISTED else []
    return separator.join([*items[:MOST_LISTED], *more])


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


# What a verdict must say when eager's result has few digits to judge by, or none.

MOST_NAMED = 3


def notes_on_digits(request: Request, model: Any, verdict: Verdict) -> list[str]:
    """Raises SetupError if a result that would be `clean` holds nothing that could have been wrong."""
    if verdict.comparison and verdict.comparison.lost:
        return [
            f"The model loses its digits in eager{_origin(request, model, is_void=False)}, so there rounding "
            "cannot be told from a fault. Compute that part in a wider dtype, and diagnose again."
        ]
    if verdict.outcome != "clean":
        return []
    calls = [_numbers(expected.eager) for expected in model.expected()]
    names = list(dict.fromkeys(name for call in calls for name in call))
    void = [
        name for name in names if not any(np.isfinite(call[name]).any() for call in calls if name in call)
    ]
    if void and void == names:
        raise SetupError(
            f"In eager every output is empty, NaN or infinite{_origin(request, model, is_void=True)}, "
            "so there is nothing to judge. Give inputs on which the model has an answer."
        )
    listed = ", ".join(void[:MOST_NAMED]) + ", …" * (len(void) > MOST_NAMED)
    return [f"Empty, NaN or infinite in eager too, so not judged: {listed}."] if void else []


def _numbers(leaves: Leaves) -> dict[str, np.ndarray]:
    arrays = {name: as_array(leaf) for name, leaf in leaves.items()}
    outputs = {name: x for name, x in arrays.items() if not isinstance(name, SideEffect | Gradient)}
    return {name: array for name, array in outputs.items() if array.dtype.kind in "biufc"}


def _origin(request: Request, model: Any, is_void: bool) -> str:
    if request.is_file:
        return ""
    from firstbad.subjects.torch.narrowing import where_digits_are_lost

    origin = where_digits_are_lost(model, is_void)
    return f", from {origin} on" if origin else ""
