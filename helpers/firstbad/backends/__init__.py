"""One file for each backend. The contract is in firstbad.locate.backend."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from firstbad.errors import SetupError, unknown
from firstbad.locate.backend import Backend

# name → (for a torch model, for an .onnx file)
BACKENDS = {
    "inductor": ("inductor.Inductor", None),
    "export": ("export.Export", None),
    "onnxruntime": ("onnx_export.ExportedToOnnxRuntime", "onnx_runtime.OnnxRuntime"),
    "tensorrt": ("tensorrt_export.ExportedToTensorRT", "tensorrt.TensorRT"),
    "torch-tensorrt": ("torch_tensorrt.TorchTensorRT", None),
    "decode": ("decode.Decode", None),
    "eager": ("eager.Eager", None),
}


def backend_for(
    choice: str | Callable[..., Any] | Backend | None, onnx_file: bool, **options: Any
) -> Backend:
    backend, given = _plain(choice, onnx_file), {name: x for name, x in options.items() if x is not None}
    if foreign := [name for name in given if not hasattr(backend, name)]:
        raise SetupError(
            f"The backend {backend.name!r} takes no `{foreign[0]}`. Leave it out, or choose another."
        )
    return replace(backend, **given) if given else backend  # type: ignore[type-var]


def _plain(choice: str | Callable[..., Any] | Backend | None, onnx_file: bool) -> Backend:
    if isinstance(choice, Backend):
        return choice
    if callable(choice):
        from firstbad.backends.custom import Custom

        return Custom(choice)
    name = choice or ("onnxruntime" if onnx_file else "inductor")
    if name not in BACKENDS:
        raise unknown("backend", str(name), BACKENDS)
    place = BACKENDS[name][onnx_file]
    if place is None:
        raise SetupError(
            f"The backend {name!r} needs a torch model. For an .onnx file, use onnxruntime or tensorrt."
        )
    module, _, kind = place.partition(".")
    return getattr(import_module(f"{__name__}.{module}"), kind)()
