"""What a `clean` covers, and so what it does not."""

from collections.abc import Mapping, Sequence
from typing import Any

from firstbad.backends.precompiled import in_words
from firstbad.diagnosis.request import Request
from firstbad.locate.backend import Backend
from firstbad.locate.leaves import dtype_name, is_array, parts
from firstbad.locate.trial import Trial

MOST_LISTED = 6


def coverage(request: Request, model: Any, backend: Backend, verdict: Trial) -> str:
    inputs = model.feeds if request.is_file else [call.tensors() for call in model.calls]
    if backend.method == "decoding":
        scope = f"decoding from {_counted(len({id(call) for call in model.calls}), 'prompt')}"
    else:
        scope = _counted(len(inputs), "call")
    shapes = _listed(list(dict.fromkeys(map(_shapes, inputs))), "; ")
    settings = dict(getattr(backend, "options", {}))
    if backend.method == "decoding" and not getattr(backend, "loop", None):
        settings["steps"] = getattr(backend, "steps", None)
    dtypes = request.dtype or " and ".join(_dtypes(model, inputs)) or "whole numbers"
    covered = f"This covers {scope} ({shapes}), in {dtypes}, with {in_words(settings)}, forward only."
    return covered + _smallest(verdict)


def _smallest(verdict: Trial) -> str:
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
