"""What a watched program compiled or exported, read from its frames and kept as it was at the time."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch

from firstbad.api import diagnose
from firstbad.backends.export import Export
from firstbad.backends.onnx_runtime import ExportedToOnnxRuntime, OnnxExport
from firstbad.diagnosis import Diagnosis
from firstbad.judge.leaves import parts
from firstbad.judge.outcomes import shorten
from firstbad.models.load import of_program
from firstbad.monitor import stack_of
from firstbad.subjects.torch.hooks import is_users
from firstbad.subjects.torch.model import Uncompiled
from firstbad.subjects.torch.problem import Call
from firstbad.subjects.torch.state import fresh
from firstbad.torch_compat import compiled_call, mark_dynamic
from firstbad.torch_settings import Settings, autocast_now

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


# What a program compiled or exported, kept as it was at the time.

MOST_CALLS, MOST_BYTES = 8, 2**30  # for each model
OTHER_SETTINGS = "The program changed a setting of torch after this call, and it could not be put back."


def identity(asked: Asked) -> tuple[Any, ...]:
    """Calls that share it go to one build."""
    mode = getattr(asked.model, "training", None), autocast_now()
    return asked.what, asked.model, repr(asked.backend), repr(asked.options), *mode


class Sighting:
    """One model on one backend, with the first call of each form."""

    def __init__(self, asked: Asked, frame: FrameType) -> None:
        self.asked, self.model = replace(asked, call=Call()), _as_it_is_now(asked.model)
        self.source, self.settings = _source(frame), Settings()
        self.calls: dict[Any, Call] = {}
        self.has_gradients = self.is_trained = False
        self.error = ""  # what the program raised in one of these calls
        self._bytes, self.is_incomplete, self._versions = 0, False, _versions(self.model)

    def add(self, call: Call, past_the_limit: bool = False) -> None:
        self.has_gradients |= self.asked.backend == "inductor" and torch.is_grad_enabled()
        if (form := _form(call)) in self.calls:
            return
        size = sum(x.numel() * x.element_size() for x in call.tensors().values())
        if (
            self.calls
            and not past_the_limit
            and (len(self.calls) >= MOST_CALLS or self._bytes + size > MOST_BYTES)
        ):
            self.is_incomplete = True
            return
        self.calls[form] = fresh(call, shared=filter(callable, [*call.args, *call.kwargs.values()]))
        self._bytes += size

    def diagnose(self, progress: bool) -> Diagnosis:
        asked, calls = self.asked, list(self.calls.values())
        label = getattr(asked.model, "__name__", type(asked.model).__name__)
        found = Diagnosis("skipped", asked.why_not, backend=getattr(asked.backend, "name", asked.backend))
        with self.settings.again() as has_its_settings:
            if not asked.why_not:
                found = diagnose(
                    self.model,
                    calls,
                    backend=asked.backend,
                    options=asked.options,
                    gradients=self.is_trained,
                    progress=progress,
                )
        doubts = {
            f"The program fails here, and the diagnosis does not: {self.error}": self.error,
            OTHER_SETTINGS: not has_its_settings,
        }
        if found.outcome == "clean" and any(doubts.values()):
            found = replace(found, outcome="other", summary=next(filter(doubts.get, doubts)), notes=[])
        return replace(found, model=label, notes=[*self._notes(), *found.notes])

    def _notes(self) -> list[str]:
        notes = [f"Seen in a call of {self.asked.what}, at {self.source}."]
        if self.is_incomplete:
            notes.append(f"The program made more kinds of call than the {len(self.calls)} that were kept.")
        if _versions(self.model) != self._versions:
            notes.append("The program changed the weights after its first call. The last ones were judged.")
        return notes


def _as_it_is_now(model: Any) -> Any:
    """A copy that shares its weights, so that a later cast, move or change of state does not reach it."""
    if not isinstance(model, torch.nn.Module):
        return model
    plain = Uncompiled(model).model
    weights = [each for each in plain.parameters() if type(each) is torch.nn.Parameter]
    try:
        return fresh(plain, weights, lambda each: torch.nn.Parameter(each.detach(), each.requires_grad))
    except (TypeError, RuntimeError):  # it holds a lock, a file or the like
        return plain


def _versions(model: Any) -> list[int]:
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return [each._version for each in weights if not each.is_inference()]


def _form(call: Call) -> tuple[Any, ...]:
    def form(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape, value.dtype, value.device, value.layout == torch.strided and value.stride()
        return value if isinstance(value, bool | int | float | str) else type(value)

    inputs = [x for x in (*call.args, *call.kwargs.values()) if not callable(x)]
    return *call.kwargs, *(form(value) for _, value in parts(inputs, ""))


def _source(frame: FrameType) -> str:
    """The program's own line, and not that of a library which compiles for it."""
    users = [each for each in stack_of(frame) if is_users(each.f_code.co_filename)] or [frame]
    found = next((each for each in users if "-packages/" not in each.f_code.co_filename), users[0])
    return shorten(f"{found.f_code.co_filename}:{found.f_lineno}")
