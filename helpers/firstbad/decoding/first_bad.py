"""The first step at which a loop goes wrong, and the module in which it does."""

from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch

from firstbad.checks.result import culprit_at
from firstbad.decoding.judge import Readings, against_no_cache, judge_steps
from firstbad.decoding.loops import (
    Loop,
)
from firstbad.decoding.steps import LOGITS, Event, Step, layers_of, watch
from firstbad.errors import SetupError
from firstbad.locate.compare import worst
from firstbad.locate.failure import Failure
from firstbad.locate.trial import Trial
from firstbad.records import Culprit
from firstbad.torch_graphs.places import Place
from firstbad.torch_graphs.problem import Call

MOST_OPS = 12


@dataclass
class Result:
    trial: Trial  # its `call` is the first bad step
    rows: list[dict[str, Any]]
    culprit: Culprit | None = None
    note: str = ""


@dataclass
class Decoding:
    loop: Loop
    model: torch.nn.Module
    call: Call

    @cached_property
    def layers(self) -> list[str]:
        return layers_of(self.model)

    def result(self) -> Result:
        steps, failure = watch(self.loop, self.model, self.call, self.layers)
        raised_in = steps[-1].raised_in if steps else None
        outside = failure and not (raised_in and raised_in[1].scope)  # the loop's own, or a bad argument
        if not steps:
            if failure:
                return Result(Trial("other", failure=failure), [])
            raise SetupError("The loop never called the model. Call the one that it is given.")
        readings = judge_steps(self.model, self.call, steps, self.layers)
        rows = [
            {"step": number, "layer": event.module or "output", "error": found.error, "excess": found.excess}
            for number, step in enumerate(readings)
            for event, found in step.items()
            if event.kind == "output"
        ]
        outputs = [each.get(LOGITS) for each in readings]
        if wrong := next((each for each in outputs if each and each.wrong), None):
            first = next(at for at, each in enumerate(readings) if self._first_wrong(each))
            return Result(Trial("wrong", wrong, call=first), rows, *self._locate(first, readings[first]))
        if outside:
            return Result(Trial("other", failure=failure), [])
        if failure:
            rows += [{**rows[0], "step": len(steps) - 1, "error": None, "excess": None}] if rows else []
            return Result(Trial("crash", failure=failure, call=len(steps) - 1), rows, _raiser(steps, failure))
        if not all(outputs):
            raise SetupError("The model's output has no axis of tokens, so its steps cannot be compared.")
        if (
            all(step.new == step.text.shape[1] for step in steps)
            and getattr(self.loop, "cache", "") is not None
        ):
            reason = "No step used a cache: each was given the whole text"
            raise SetupError(f"{reason}. Decode at least one token after the prompt, with the cache on.")
        return Result(Trial("clean", worst(filter(None, outputs))), rows)

    def _locate(self, number: int, by_layer: Readings) -> tuple[Culprit, str]:
        """Decode again, and watch each module of the first bad layer and around the layers."""
        first = self._first_wrong(by_layer)
        others = tuple(f"{layer}." for layer in self.layers if not first or layer != first.module)
        modules = [
            name for name, _ in self.model.named_modules() if name and not f"{name}.".startswith(others)
        ]
        modules += [name.rstrip(".") for name in others]
        step = watch(self.loop, self.model, self.call, modules, number)[0][number]
        (readings,) = against_no_cache(self.model, self.call, step.text, [step], modules)
        event = self._first_wrong(readings) or LOGITS
        # The operations since the last value that was still right.
        end = step.story.index(event)
        start = max((at for at, each in enumerate(step.story[:end]) if each in readings), default=-1)
        span = [each for each in step.story[start + 1 : end] if not isinstance(each, Event)]
        cached = [each for each in span if "Cache." in each[0]]
        # A module whose input could not be compared may have been handed the error.
        unproven = {x.module for x in step.seen if x.kind == "input" and x not in readings}
        scopes = [[name for name in place.scope if name not in unproven] for _, place in span]
        scope = tuple(commonprefix(scopes)) or (event.module,) * (not span)
        places = [place for _, place in cached or span]
        own = [place for place in places if place.module in scope[-1:]] or places or [Place((), None, "")]
        place = replace(own[-1], scope=scope)
        ops = list(dict.fromkeys(op for op, _ in [*cached, *span]))[:MOST_OPS]
        culprit = culprit_at(place, ops, str(readings.get(event, "")))
        misled = next((x for x, found in readings.items() if x.kind == "positions" and found.wrong), None)
        note = (
            f"At step {number}, the position_ids given to {misled.module} are not those of the text."
            if misled
            else ""
        )
        return replace(culprit, step=number, minimal=len(ops) == 1), note

    def _first_wrong(self, readings: Readings) -> Event | None:
        """A rotary embedding that is given other positions rightly gives other angles, and is excused."""
        misled = {x.module for x, found in readings.items() if x.kind == "positions" and found.wrong}
        excused = {
            Event("output", name) for name in misled if not list(self.model.get_submodule(name).parameters())
        }
        return next(
            (
                x
                for x, found in readings.items()
                if found.wrong and x.kind != "positions" and x not in excused
            ),
            None,
        )


def _raiser(steps: list[Step], failure: Failure) -> Culprit:
    step = steps[-1]
    assert step.raised_in
    op, place = step.raised_in
    return replace(culprit_at(place, filter(None, [op]), str(failure), "crash"), step=len(steps) - 1)
