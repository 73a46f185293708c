"""Find the first bad operation, decoding step and release of a compiled or exported PyTorch model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors
    from firstbad.api import assert_clean as assert_clean
    from firstbad.api import diagnose as diagnose
    from firstbad.checks import check_fake_kernels as check_fake_kernels
    from firstbad.checks import check_index_bounds as check_index_bounds
    from firstbad.checks import check_meta_tensors as check_meta_tensors
    from firstbad.checks import index_bounds as index_bounds
    from firstbad.checks import watch_meta_tensors as watch_meta_tensors
    from firstbad.diagnosis import Diagnosis as Diagnosis
    from firstbad.experiments import Reference as Reference
    from firstbad.experiments import cold_compile as cold_compile
    from firstbad.kernel_fusions import fusions as fusions
    from firstbad.notebook import record as record
    from firstbad.notebook import show_source as show_source
    from firstbad.notebook import table as table
    from firstbad.report.plots import plot_errors as plot_errors
    from firstbad.report.plots import plot_heat_maps as plot_heat_maps
    from firstbad.report.plots import plot_series as plot_series
    from firstbad.watching import watch as watch
    from firstbad.workbook import quoted as quoted

# Loaded on first use, so that the command line starts without torch, pandas or matplotlib.
_HOMES = {
    "Diagnosis": "firstbad.diagnosis",
    "diagnose": "firstbad.api",
    "assert_clean": "firstbad.api",
    "watch": "firstbad.watching",
    "check_fake_kernels": "firstbad.checks",
    "check_index_bounds": "firstbad.checks",
    "index_bounds": "firstbad.checks",
    "check_meta_tensors": "firstbad.checks",
    "watch_meta_tensors": "firstbad.checks",
    "fusions": "firstbad.kernel_fusions",
    "Reference": "firstbad.experiments",
    "cold_compile": "firstbad.experiments",
    "plot_errors": "firstbad.report.plots",
    "plot_heat_maps": "firstbad.report.plots",
    "plot_series": "firstbad.report.plots",
    "quoted": "firstbad.workbook",
    "record": "firstbad.notebook",
    "show_source": "firstbad.notebook",
    "table": "firstbad.notebook",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstbad' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
