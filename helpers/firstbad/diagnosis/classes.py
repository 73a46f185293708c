"""A tracer refuses a model for the class of what it takes or returns. None of its operations is to blame."""

import ast
import copy
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from firstbad.diagnosis.pasting import pasted
from firstbad.diagnosis.result import Diagnosis
from firstbad.locate.failure import Failure
from firstbad.locate.isolate import can_fork
from firstbad.locate.lab import Lab
from firstbad.locate.leaves import children
from firstbad.locate.sources import shorten
from firstbad.locate.trial import Trial
from firstbad.records import BUG_SHOWED, Culprit, Workaround
from firstbad.torch_compat import forget_pytree_classes
from firstbad.torch_graphs.model import TorchModel
from firstbad.torch_graphs.state import fresh, restoring, tensors_in

OF_OUTPUTS = re.compile(r"output|return|pytree", re.IGNORECASE)
DEEPEST = 8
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


REGISTER = """import torch


def register(kind):
    def with_keys(value):
        return [(torch.utils._pytree.GetAttrKey(k), x) for k, x in vars(value).items()], list(vars(value))

    def rebuild(values, names):
        vars(value := object.__new__(kind)).update(zip(names, values))
        return value

    torch.utils._pytree.register_pytree_node(
        kind,
        lambda value: (list(vars(value).values()), list(vars(value))),
        rebuild,
        serialized_type_name=kind.__qualname__,
        flatten_with_keys_fn=with_keys,
    )

"""


def refused_input(lab: Lab, model: TorchModel, verdict: Trial, found: Diagnosis) -> Diagnosis | None:
    """Only if the failure names the class, and goes away once that is registered."""
    if not (failure := verdict.failure):
        return None
    places = dict(
        reversed([x for name, given in vars(model.example()).items() for x in _unknown_in(given, name)])
    )
    named = set(re.findall(r"\w+", failure.trace[-2000:]))
    if not (kind := next((each for each in places if each.__name__ in named), None)):
        return None
    lines = [
        f"{'torch.export.register_dataclass' if is_dataclass(x) else 'register'}(type({at}))"
        for x, at in places.items()
    ]
    code = "\n".join(["import torch\n" if all(map(is_dataclass, places)) else REGISTER, *lines])
    lab.say(f"building the model with {kind.__name__} registered")
    mended = pasted(model, lab.backend, first=code)
    try:
        proof = lab.trial(lambda: model, mended, full=True)
    finally:
        forget_pytree_classes(places)  # with no fork, that build ran in the user's process
    if _proves_nothing(proof, failure):
        return None
    detail = f"{places[kind]} is of the class {kind.__name__}, which the tracer cannot take apart"
    culprit = Culprit("", [], None, "", "crash", detail, stage="tracing")
    found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
    sentence = f"Register {', '.join(each.__name__ for each in places)} with torch."
    if proof.outcome in BUG_SHOWED:
        return _one_step_on(found, sentence, proof)
    text = mended.recipe(model.is_dynamic)
    return replace(found, workaround=Workaround(text, proof.outcome == "clean", sentence, proof.error))


def _unknown_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[type, str]]:
    """Each object that holds tensors and that torch cannot take apart, with the code that reaches it."""
    for path, leaf in tree_flatten_with_path(value)[0] if depth < DEEPEST else ():
        if not (isinstance(leaf, torch.Tensor) or callable(leaf)) and tensors_in(leaf, ""):
            yield type(leaf), (at := name + keystr(path))
            for suffix, child in children(leaf):
                yield from _unknown_in(child, at + suffix, depth + 1)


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
        if _proves_nothing(proof, failure):
            continue
        detail = f"output{path} is of the class {kind}, which cannot be traced"
        culprit = Culprit("", [], *_return_line(model.model), "crash", detail, stage="tracing")
        found = replace(found, culprits=[culprit], notes=[*found.notes, f"Here {detail}."])
        if proof.outcome in BUG_SHOWED:
            return _one_step_on(found, sentence, proof)
        mended = pasted(model, lab.backend, first=code)
        proof = lab.trial(partial(_mended, model, code), mended, full=True)
        if proof.outcome not in ("clean", "skipped"):
            return replace(found, notes=[*found.notes, f"{sentence} No code for that was proven."])
        text = mended.recipe(model.is_dynamic)
        return replace(found, workaround=Workaround(text, proof.outcome == "clean", sentence, proof.error))
    return None


def _proves_nothing(proof: Trial, failure: Failure) -> bool:
    return proof.outcome == "other" or bool(proof.failure and proof.failure.is_like(failure))


def _one_step_on(found: Diagnosis, sentence: str, proof: Trial) -> Diagnosis:
    """For a mend that clears this failure, and uncovers another."""
    more = f"{sentence} Then diagnose again: a trial of that still failed ({proof.detail})."
    return replace(found, notes=[*found.notes, more])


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
