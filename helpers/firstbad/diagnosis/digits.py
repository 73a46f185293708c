"""What a verdict must say when eager's result has few digits to judge by, or none."""

from typing import Any

import numpy as np

from firstbad.diagnosis.request import Request
from firstbad.errors import SetupError
from firstbad.locate.expected import AFTER_THE_CALL, Leaves
from firstbad.locate.leaves import as_array
from firstbad.locate.trial import Trial

MOST_NAMED = 3


def notes_on_digits(request: Request, model: Any, verdict: Trial) -> list[str]:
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
    outputs = {name: x for name, x in arrays.items() if not name.startswith(AFTER_THE_CALL)}
    return {name: array for name, array in outputs.items() if array.dtype.kind in "biufc"}


def _origin(request: Request, model: Any, is_void: bool) -> str:
    if request.is_file:
        return ""
    from firstbad.checks.digits import where_digits_are_lost

    origin = where_digits_are_lost(model, is_void)
    return f", from {origin} on" if origin else ""
