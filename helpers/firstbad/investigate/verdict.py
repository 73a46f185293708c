"""The last call of a notebook. The verdict is stored in the notebook itself, as one of its outputs."""

import os
import platform
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args

from IPython.display import display

from firstbad.errors import unknown
from firstbad.records import BUG_SHOWED, FORMAT, VERDICT_MIME, Evidence, Run
from firstbad.report.style import banner, fix_sentence

if TYPE_CHECKING:
    from firstbad.investigate.trials import Trial

WATCHED = (
    "torch", "transformers", "numpy", "triton", "onnx", "onnxscript", "onnxruntime",
    "tensorrt", "tensorrt-rtx", "torch-tensorrt",
)  # fmt: skip


def imported_versions(*packages: str) -> dict[str, str]:
    """Versions as the imported modules state them, which is not always what an installer was asked for."""
    versions = {"python": platform.python_version()}
    for package in (*WATCHED, *packages, *os.environ.get("FIRSTBAD_PACKAGES", "").split()):
        version = getattr(sys.modules.get(package.replace("-", "_")), "__version__", None)
        if version:
            versions[package] = str(version)
    return versions


def record(
    broken: "Trial",
    fixed: "Trial | None" = None,
    broken_again: "Trial | None" = None,
    *,
    package: str = "torch",
    evidence: Evidence = "live",
    curve: Mapping[Any, float | None] | None = None,
    curve_axis: str = "",
) -> None:
    """Record the outcome of `broken`, and whether `fixed` and `broken_again` prove the fix.

    `package` is the one under study. `curve` gives the error along `curve_axis`, for the summary.
    """
    if evidence not in get_args(Evidence):
        raise unknown("kind of evidence", evidence, get_args(Evidence))
    verified = None
    if broken.outcome in BUG_SHOWED and fixed is not None:
        came_back = broken_again is None or broken_again.outcome == broken.outcome
        verified = fixed.outcome == "clean" and came_back
    measured = broken.comparison or (fixed.comparison if fixed else None)
    run = Run(
        outcome=broken.outcome,
        detail=broken.detail,
        evidence=evidence,
        fix_verified=verified,
        package=package,
        versions=imported_versions(package),
        error=broken.error,
        rounding=measured.rounding if measured else None,
        fixed_error=fixed.error if fixed else None,
        curve_axis=curve_axis,
        curve={str(x): None if y is None else float(y) for x, y in (curve or {}).items()},
    )
    sentence = (
        f"on {run.release or 'this Python'} ({evidence}): {run.detail.rstrip('.')}. {fix_sentence(run)}"
    )
    shown = {"text/html": banner(run.outcome, sentence), "text/plain": f"{run.outcome} {sentence}"}
    display({VERDICT_MIME: {"format": FORMAT, **run.to_json()}, **shown}, raw=True)
