"""One file for each backend. The contract is in firstbad.search.contracts.

A file offers its class as FOR_MODELS, or as FOR_ONNX_FILES. None may import torch until it is used.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from firstbad.backends.custom import Custom
from firstbad.errors import SetupError, unknown
from firstbad.search.contracts import Backend


def offered(onnx_file: bool = False) -> dict[str, type[Backend]]:
    modules = (
        import_module(f"{__name__}.{each.name}")
        for each in pkgutil.iter_modules(__path__)
        if each.name != "snippets"
    )
    kinds = (getattr(module, "FOR_ONNX_FILES" if onnx_file else "FOR_MODELS", None) for module in modules)
    return {kind.name: kind for kind in kinds if kind}


def backend_for(
    choice: str | Callable[..., Any] | Backend | None, onnx_file: bool, **options: Any
) -> Backend:
    backend, given = _plain(choice, onnx_file), {name: x for name, x in options.items() if x is not None}
    if foreign := [name for name in given if not hasattr(backend, name)]:
        raise SetupError(
            f"The backend {backend.name!r} takes no `{foreign[0]}`. Leave it out, or choose another."
        )
    return replace(backend, **given) if given else backend


def _plain(choice: str | Callable[..., Any] | Backend | None, onnx_file: bool) -> Backend:
    if isinstance(choice, Backend):
        return choice
    if callable(choice):
        return Custom(choice)
    name, kinds = choice or ("onnxruntime" if onnx_file else "inductor"), offered(onnx_file)
    if name in kinds:
        return kinds[name]()
    if name in offered():
        choices = " or ".join(kinds)
        raise SetupError(f"The backend {name!r} needs a torch model. For an .onnx file, use {choices}.")
    raise unknown("backend", str(name), kinds)
