"""Find the first bad operation, decoding step and release of a compiled or exported PyTorch model."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the command line starts without torch, pandas or matplotlib.
_HOMES = {
    "Diagnosis": "firstbad.diagnosis.result",
    "diagnose": "firstbad.diagnosis.api",
    "assert_clean": "firstbad.diagnosis.api",
    "watch": "firstbad.watching.api",
    "check_fake_kernels": "firstbad.checks.fake_kernels",
    "check_index_bounds": "firstbad.checks.index_bounds",
    "index_bounds": "firstbad.checks.index_bounds",
    "check_meta_tensors": "firstbad.checks.meta_tensors",
    "watch_meta_tensors": "firstbad.checks.meta_tensors",
    "fusions": "firstbad.diagnosis.fusions",
    "Reference": "firstbad.investigate.trials",
    "cold_compile": "firstbad.investigate.compiling",
    "plot_errors": "firstbad.report.plots",
    "plot_heat_maps": "firstbad.report.plots",
    "plot_series": "firstbad.report.plots",
    "quoted": "firstbad.workbook",
    "record": "firstbad.investigate.verdict",
    "show_source": "firstbad.investigate.display",
    "table": "firstbad.investigate.display",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstbad' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
