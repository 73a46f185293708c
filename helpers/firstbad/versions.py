"""The releases that this process really runs."""

import os
import platform
import sys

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
