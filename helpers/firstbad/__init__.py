"""Find the first bad operation, decoding step and release of a compiled or exported PyTorch model."""

from importlib import import_module
from typing import Any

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
