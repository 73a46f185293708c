"""A tracer refuses a model for the class of what it returns. None of its operations is to blame."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from firstbad.diagnosis.pasting import pasted
from firstbad.diagnosis.result import Diagnosis
from firstbad.locate.isolate import can_fork
from firstbad.locate.lab import Lab
from firstbad.locate.sources import shorten
from firstbad.locate.trial import Trial
from firstbad.records import BUG_SHOWED, Culprit, Workaround
from firstbad.torch_graphs.model import TorchModel
from firstbad.torch_graphs.state import fresh, restoring

OF_OUTPUTS = re.compile(r"output|return|pytree", re.IGNORECASE)
NO_CACHE = "model.config.use_cache = False"
ONLY_TENSORS = """import torch


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, (dict, list, tuple)):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        value = [*(getattr(value, name, None) for name in slots), *getattr(value, "__dict__", {}).values()]
    parts = value.values() if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in tensors_in(part)]


model.register_forward_hook(lambda module, args, output: tensors_in(output))"""


def refused_output(lab: Lab, model: TorchModel, verdict: Trial, found: Diagnosis) -> Diagnosis | None:
    """Only if the failure names the class, and goes away once the model stops returning it."""
    failure = verdict.failure
    if not (failure and OF_OUTPUTS.search(failure.message)):
        return None
    named = set(re.findall(r"\w+", failure.message))
    refused = [(path, kind) for path, kind in _objects_returned(model) if kind in named]
    if not refused:
        return None
    path, kind = refused[0]
    lab.say(f"building the model without its {kind}")
    for sentence, code in _mends(model.model):
        proof = lab.trial(partial(_mended, model, code), full=True)
        if proof.outcome == "other" or (proof.failure and proof.failure.is_like(failure)):
            continue
        detail = f"output{path} is of the class {kind}, which cannot be traced"
        culprit = Culprit("", [], *_return_line(model.model), "crash", detail, stage="tracing")
        found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
        if proof.outcome in BUG_SHOWED:
            more = f"{sentence} Then diagnose again: a trial of that still failed ({proof.detail})."
            return replace(found, notes=[*found.notes, more])
        mended = pasted(model, lab.backend, first=code)
        proof = lab.trial(partial(_mended, model, code), mended, full=True)
        if proof.outcome not in ("clean", "skipped"):
            return replace(found, notes=[*found.notes, f"{sentence} No code for that was proven."])
        text = mended.recipe(model.is_dynamic)
        return replace(found, workaround=Workaround(text, proof.outcome == "clean", sentence, proof.error))
    return None


def _objects_returned(model: TorchModel) -> list[tuple[str, str]]:
    call = fresh(model.example())
    with restoring(model.model), torch.no_grad():
        found, _ = tree_flatten_with_path(model.model(*call.args, **call.kwargs))
    plain = torch.Tensor | int | float | str | None
    return [(keystr(path), type(leaf).__name__) for path, leaf in found if not isinstance(leaf, plain)]


def _mends(model: torch.nn.Module) -> Iterator[tuple[str, str]]:
    if getattr(getattr(model, "config", None), "use_cache", False):
        yield "Turn off use_cache.", NO_CACHE
    yield "Return the tensors alone, as a list.", ONLY_TENSORS


def _mended(model: TorchModel, code: str) -> TorchModel:
    module = model.model if can_fork() else copy.deepcopy(model.model)
    exec(code, {"model": module})
    return model.with_module(module)


def _return_line(model: Any) -> tuple[str | None, str]:
    """That of `forward`, or its first line if it has several."""
    with suppress(OSError, TypeError, SyntaxError):
        forward = inspect.unwrap(getattr(model.forward, "written_as", model.forward))
        lines, first = inspect.getsourcelines(forward)
        (function,) = ast.parse(textwrap.dedent("".join(lines))).body
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return)]
        at = (returns[0] if len(returns) == 1 else function).lineno - 1
        return shorten(f"{inspect.getsourcefile(forward)}:{first + at}"), lines[at].strip()
    return None, ""
