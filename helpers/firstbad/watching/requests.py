"""One call of a compiler or an exporter, read from its frame as what to ask of `diagnose`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from firstbad.backends.export import Export
from firstbad.backends.onnx_export import ExportedToOnnxRuntime, OnnxExport
from firstbad.models.load import of_program
from firstbad.torch_compat import compiled_call, mark_dynamic
from firstbad.torch_graphs.problem import Call
from firstbad.torch_graphs.state import fresh

CALLS_ITS_MODULE = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")
OLD_EXPORTER = "It uses the TorchScript exporter, and firstbad judges only the one that dynamo=True selects."


@dataclass(frozen=True)
class Asked:
    what: str  # the function that the program called
    model: Any
    call: Call
    backend: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    why_not: str = ""  # set if it cannot be judged as the program runs it


def _compile(frame: FrameType) -> Asked | None:
    if not (found := compiled_call(frame)):
        return None
    (model, settings), args = found, frame.f_locals["args"]
    if getattr(model, "__name__", "") in CALLS_ITS_MODULE:
        if isinstance(owner := getattr(model, "__self__", None), torch.nn.Module):
            model = owner
        elif args and isinstance(args[0], torch.nn.Module):  # a decorator in the class
            model, *args = args
    return Asked("torch.compile", model, Call(tuple(args), frame.f_locals["kwargs"]), "inductor", settings)


def _export(frame: FrameType) -> Asked:
    given = frame.f_locals
    model, call = given["mod"], Call(given["args"], dict(given["kwargs"] or {}))
    backend = Export(decompose=False, strict=given["strict"])
    return Asked("torch.export.export", model, _marked(model, call, given["dynamic_shapes"]), backend)


def _decompositions(frame: FrameType) -> Asked:
    why_not = "It has a table of its own, which firstbad does not take." * bool(
        frame.f_locals["decomp_table"]
    )
    backend = Export(decompose=frame.f_locals["decomp_table"] is None)
    return Asked("run_decompositions", *of_program(frame.f_locals["self"]), backend, why_not=why_not)


def _onnx_export(frame: FrameType) -> Asked:
    given = frame.f_locals
    model, args = given["model"], given["args"]
    if isinstance(model, torch.export.ExportedProgram):
        model, call = of_program(model)
    else:
        args, kwargs = tuple(args) if isinstance(args, tuple | list) else (args,), given["kwargs"]
        if kwargs is None and args and isinstance(args[-1], dict):  # the exporter takes it for the keywords
            args, kwargs = args[:-1], args[-1]
        call = _marked(model, Call(args, dict(kwargs or {})), given["dynamic_shapes"])
        for name, tensor in zip(given["input_names"] or (), call.tensors().values(), strict=False):
            mark_dynamic(tensor, (given["dynamic_axes"] or {}).get(name, ()))
    settings = "".join(
        f", {x}={given[x]}" for x in ("opset_version", "optimize") if given.get(x) not in (None, True)
    )
    why_not = "" if given["dynamo"] else OLD_EXPORTER
    if given.get("custom_translation_table"):
        why_not = "It has a custom_translation_table, which firstbad does not take."
    backend = ExportedToOnnxRuntime(export=OnnxExport(settings))
    return Asked("torch.onnx.export", model, call, backend, why_not=why_not)


def _aot_inductor(frame: FrameType) -> Asked:
    given = frame.f_locals
    options = {
        k: x for k, x in (given["inductor_configs"] or {}).items() if not k.endswith(("_path", ".package"))
    }
    return Asked("AOTInductor", *of_program(given["exported_program"]), "aot-inductor", options)


def _torch_tensorrt(frame: FrameType) -> Asked:
    given, parameters = frame.f_locals, inspect.signature(frame.f_globals["compile"]).parameters.values()
    settings = [
        x for x in parameters if x.kind is x.KEYWORD_ONLY and "inputs" not in x.name and x.name != "device"
    ]
    options = {
        x.name: given[x.name] for x in settings if given[x.name] != x.default or x.name == "min_block_size"
    }
    return Asked("Torch-TensorRT", *of_program(given["exported_program"]), "torch-tensorrt", options)


def _marked(model: Any, call: Call, dynamic_shapes: Any) -> Call:
    """A copy, in which the dimensions that an export is told are dynamic are marked so."""
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection, or its kind
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, call.args, call.kwargs)
    call = fresh(call)
    if dynamic_shapes:
        _mark(inspect.signature(model.forward).bind(*call.args, **call.kwargs).arguments, dynamic_shapes)
    return call


def _mark(value: Any, shapes: Any) -> None:
    if not shapes:
        return
    if isinstance(value, torch.Tensor):
        for dim, size in shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes):
            if isinstance(getattr(size, "max", None), int):
                torch._dynamo.mark_dynamic(value, dim, min=size.min, max=size.max)
            elif not isinstance(size, int | None) and "STATIC" not in repr(size):
                mark_dynamic(value, [dim])
    elif isinstance(value, Mapping) and isinstance(shapes, Mapping):
        for name, child in value.items():  # the shapes of **kwargs may stand beside the others
            _mark(child, shapes.get(name, shapes if isinstance(child, Mapping) else None))
    else:
        inner = value.values() if isinstance(value, Mapping) else value
        children = (
            inner if isinstance(value, Mapping | list | tuple) else torch.utils._pytree.tree_leaves(value)
        )
        for child, own in zip(children, shapes, strict=False):
            _mark(child, own)


# By the module whose function the program called.
READERS: dict[str, Callable[[FrameType], Asked | None]] = {
    "torch._dynamo": _compile,
    "torch.export": _export,
    "torch.export.exported_program": _decompositions,
    "torch.onnx": _onnx_export,
    "torch._inductor": _aot_inductor,
    "torch_tensorrt.dynamo._compiler": _torch_tensorrt,
}
