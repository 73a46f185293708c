"""What a program compiled or exported, kept as it was at the time."""

from contextlib import nullcontext
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from firstbad.diagnosis.api import diagnose
from firstbad.diagnosis.result import Diagnosis
from firstbad.locate.leaves import parts
from firstbad.locate.sources import shorten
from firstbad.models.compiled import Uncompiled
from firstbad.monitor import stack_of
from firstbad.torch_graphs.places import is_users
from firstbad.torch_graphs.problem import Call
from firstbad.torch_graphs.settings import Settings
from firstbad.torch_graphs.state import fresh
from firstbad.torch_graphs.tape import autocast_now
from firstbad.watching.requests import Asked

MOST_CALLS, MOST_BYTES = 8, 2**30  # for each model
OTHER_SETTINGS = "The program changed a setting of torch after this call, and it could not be put back."
TRAINED = "Its forward pass agrees with eager, but the program calls backward, and gradients are not judged."


def identity(asked: Asked) -> tuple[Any, ...]:
    """Calls that share it go to one build."""
    mode = getattr(asked.model, "training", None), autocast_now()
    return asked.what, asked.model, repr(asked.backend), repr(asked.options), *mode


class Sighting:
    """One model on one backend, with the first call of each form."""

    def __init__(self, asked: Asked, frame: FrameType) -> None:
        self.asked, self.model = replace(asked, call=Call()), _as_it_is_now(asked.model)
        self.source, self.settings, self.autocast = _source(frame), Settings(), autocast_now()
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
        autocast = torch.autocast(*self.autocast) if self.autocast else nullcontext()
        with self.settings.again() as has_its_settings, autocast:
            if not asked.why_not:
                found = diagnose(
                    self.model, calls, backend=asked.backend, options=asked.options, progress=progress
                )
        doubts = {
            f"The program fails here, and the diagnosis does not: {self.error}": self.error,
            OTHER_SETTINGS: not has_its_settings,
            TRAINED: self.is_trained,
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
