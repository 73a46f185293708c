"""`--backend decode`: try each cache, then write a repro and find a way round."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from firstbad.backends.decode import CACHES, Decode
from firstbad.decoding.first_bad import Decoding, Result
from firstbad.decoding.loops import (
    Generate,
    HandOnTheCache,
    Loop,
    can_generate,
    padded_on_the_left,
)
from firstbad.decoding.repro import write_repro
from firstbad.diagnosis.request import Request
from firstbad.diagnosis.result import Diagnosis
from firstbad.diagnosis.verdict import verdict_of
from firstbad.errors import SetupError
from firstbad.locate.isolate import Died
from firstbad.locate.lab import Lab, death
from firstbad.records import Workaround
from firstbad.torch_graphs.model import TorchModel
from firstbad.torch_graphs.problem import Call

MOVED = "A row ended in padding, so the padding was moved to the left. Decode with padding_side='left'."


@dataclass(frozen=True)
class _Pasted(Generate):
    """The loop, set up by the very text that the user is given."""

    def setting(self, model: Any) -> str:
        return f"{super().setting(model)}\ncompiled = model.generate"


def investigate(request: Request, model: TorchModel, lab: Lab) -> Iterator[Diagnosis]:
    backend, module = lab.backend, model.model
    assert isinstance(backend, Decode)
    given = list({id(each): each for each in model.calls}.values())
    calls = given if backend.loop else [padded_on_the_left(module, each) for each in given]
    is_ours = str(request.model).startswith("hf:") and not (request.inputs or request.args or request.kwargs)
    notes = [MOVED] * any(a is not b and not is_ours for a, b in zip(calls, given, strict=True))
    tried: list[tuple[Loop, Call, Result]] = []
    for call, loop in product(calls, _loops(backend, module)):
        if (result := _attempt(lab, loop, module, call)).trial.outcome == "other":
            notes.append(f"The model cannot decode {_how(loop)}: {result.trial.detail}")
            continue
        tried.append((loop, call, result))
        if result.trial.outcome != "clean":
            model.check_repeats()
            del tried[:-1]
            break
    if not tried:
        raise SetupError(notes[-1])
    loop, call, result = tried[-1]
    subject = f"Decoding {' and '.join(dict.fromkeys(_how(each) for each, *_ in tried))}"
    found = verdict_of(request, model, lab, replace(result.trial, call=0), subject)
    culprits = [result.culprit] if result.culprit else []
    covered = found.notes[-1:] if found.outcome == "clean" else []  # the rest is about a plain forward pass
    found = replace(
        found, culprits=culprits, rows=result.rows, notes=[*notes, *filter(None, [result.note]), *covered]
    )
    yield found
    if found.outcome == "clean" or request.locate_only or not can_generate(module):
        return
    if isinstance(loop, Generate) and result.culprit:
        lab.say("writing the repro")
        found = replace(
            found, repro=write_repro(module, loop, call, result.trial, result.culprit.module or "")
        )
        yield found
    yield _with_a_workaround(found, lab, module, loop, padded_on_the_left(module, call))


def _loops(backend: Decode, model: torch.nn.Module) -> list[Loop]:
    if backend.loop:
        return [backend.loop]
    if can_generate(model):
        return [Generate(cache, backend.steps) for cache in ([backend.cache] if backend.cache else CACHES)]
    if backend.cache == "static":
        raise SetupError("Only a model with `generate` can be given a static cache. Leave out --cache.")
    return [HandOnTheCache(backend.steps)]


def _attempt(lab: Lab, loop: Loop, model: torch.nn.Module, call: Call) -> Result:
    lab.say(f"decoding {_how(loop)}")
    (result,) = lab.attempt([Decoding(loop, model, call).result], full=True)
    return Result(death(result), []) if isinstance(result, Died) else result


def _with_a_workaround(
    found: Diagnosis, lab: Lab, model: torch.nn.Module, loop: Loop, call: Call
) -> Diagnosis:
    steps = getattr(loop, "steps", None) or 1 + max((each["step"] for each in found.rows), default=0)
    for cache in (*CACHES, None):
        other = _Pasted(cache, steps)
        if (
            Generate(cache, steps) != loop
            and (proof := _attempt(lab, other, model, call).trial).outcome == "clean"
        ):
            text = other.setting(model)
            return replace(
                found, workaround=Workaround(text, True, f"Use generate {_how(other)}.", proof.error)
            )
    return replace(found, notes=[*found.notes, "No workaround was found."])


def _how(loop: Loop) -> str:
    if isinstance(loop, Generate):
        return f"with a {loop.cache} cache" if loop.cache else "with no cache"
    return "with the model's own cache" if isinstance(loop, HandOnTheCache) else "with your loop"
