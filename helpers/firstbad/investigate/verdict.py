"""The last call of a notebook. The verdict is stored in the notebook itself, as one of its outputs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from IPython.display import display

from firstbad.diagnosis.result import Diagnosis
from firstbad.records import BUG_SHOWED, FORMAT, VERDICT_MIME, Evidence, Run
from firstbad.report.style import banner, fix_sentence
from firstbad.versions import imported_versions

if TYPE_CHECKING:
    from firstbad.locate.trial import Trial


def record(
    broken: "Trial | Diagnosis",
    fixed: "Trial | Diagnosis | None" = None,
    broken_again: "Trial | Diagnosis | None" = None,
    *,
    package: str = "torch",
    stands_in_for: str = "",
    real_part: tuple[str, "Diagnosis"] | None = None,
    curve: Mapping[Any, float | None] | None = None,
    curve_axis: str = "",
) -> None:
    """Record the outcome of `broken`, and whether `fixed` and `broken_again` prove the fix.

    `broken_again` is a run with the fix taken off. Without it, the fix is not verified.
    `broken` may be a diagnosis, whose workaround then stands for the fix.
    `package` is the one under study. `curve` gives the error along `curve_axis`, for the summary.
    `stands_in_for` names the part that was replaced, if one was. The evidence is then `stand-in`.
    `real_part` is that part's package, if it is here, with a diagnosis of how far it got.
    """
    evidence: Evidence = "stand-in" if stands_in_for else "live"
    fixed_error = fixed.error if fixed else None
    verified = None
    if broken.outcome in BUG_SHOWED and fixed is not None:
        verified = fixed.outcome == "clean" and _came_back(broken, broken_again)
    if isinstance(broken, Diagnosis):
        rounding = broken.rounding
        if broken.workaround and fixed is None:
            verified, fixed_error = broken.workaround.verified, broken.workaround.error
    else:
        measured = broken.comparison or getattr(fixed, "comparison", None)
        rounding = measured.rounding if measured else None
    run = Run(
        outcome=broken.outcome,
        detail=broken.detail or getattr(broken, "summary", ""),
        evidence=evidence,
        stands_in_for=stands_in_for,
        real_part=_described(*real_part) if real_part else {},
        fix_verified=verified,
        package=package,
        versions=imported_versions(package) | getattr(broken, "versions", {}),
        error=broken.error,
        rounding=rounding,
        fixed_error=fixed_error,
        curve_axis=curve_axis,
        curve={str(x): None if y is None else float(y) for x, y in (curve or {}).items()},
    )
    basis = f"with a stand-in for {stands_in_for}" if stands_in_for else evidence
    sentence = f"on {run.release or 'this Python'} ({basis}): {run.detail.rstrip('.!')}. {fix_sentence(run)}"
    shown = {"text/html": banner(run.outcome, sentence), "text/plain": f"{run.outcome} {sentence}"}
    display({VERDICT_MIME: {"format": FORMAT, **run.to_json()}, **shown}, raw=True)


def _came_back(broken: "Trial | Diagnosis", again: "Trial | Diagnosis | None") -> bool:
    if again is None:
        return isinstance(broken, Diagnosis) and bool(broken.culprits)  # its search showed the bug again
    first, second = (getattr(each, "failure", None) for each in (broken, again))
    return again.outcome == broken.outcome and (not (first and second) or second.is_like(first))


def _described(package: str, diagnosis: Diagnosis) -> dict[str, str]:
    release = f"{package} {diagnosis.versions.get(package, '')}".strip()
    return {"release": release, "outcome": diagnosis.outcome, "detail": diagnosis.summary}
