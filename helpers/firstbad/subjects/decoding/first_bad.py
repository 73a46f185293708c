"""The first step at which a loop goes wrong, and the module in which it does."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import torch

from firstbad.checks import culprit_at
from firstbad.errors import SetupError
from firstbad.judge.compare import Comparison, worst
from firstbad.judge.expected import Leaves
from firstbad.judge.outcomes import Failure, Verdict
from firstbad.records import Culprit
from firstbad.subjects.decoding.loops import (
    LOGITS,
    Event,
    Loop,
    Step,
    accepted_by,
    by_keyword,
    layers_of,
    logits_of,
    noting,
    positions_of,
    token_argument,
    watch,
)
from firstbad.subjects.torch.hooks import Place
from firstbad.subjects.torch.problem import Call
from firstbad.subjects.torch.reference import expect
from firstbad.subjects.torch.shadow import Shadow
from firstbad.subjects.torch.state import fresh, restoring

MOST_OPS = 12
Readings = dict[Event, Comparison]  # of one step, in order


@dataclass
class Result:
    trial: Verdict  # its `call` is the first bad step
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
                return Result(Verdict("other", failure=failure), [])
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
            return Result(Verdict("wrong", wrong, call=first), rows, *self._locate(first, readings[first]))
        if outside:
            return Result(Verdict("other", failure=failure), [])
        if failure:
            rows += [{**rows[0], "step": len(steps) - 1, "error": None, "excess": None}] if rows else []
            return Result(
                Verdict("crash", failure=failure, call=len(steps) - 1), rows, _raiser(steps, failure)
            )
        if not all(outputs):
            raise SetupError("The model's output has no axis of tokens, so its steps cannot be compared.")
        if (
            all(step.new == step.text.shape[1] for step in steps)
            and getattr(self.loop, "cache", "") is not None
        ):
            reason = "No step used a cache: each was given the whole text"
            raise SetupError(f"{reason}. Decode at least one token after the prompt, with the cache on.")
        return Result(Verdict("clean", worst(filter(None, outputs))), rows)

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


# Hold each step against the same text in a forward pass with no cache.


def judge_steps(model: Any, call: Call, steps: Sequence[Step], modules: Collection[str]) -> list[Readings]:
    """One pass over the whole text serves every step. Where that disagrees, the step gets its own pass.

    The two differ for a model whose rotary angles depend on the length, and its cache is not to blame.
    """
    text = steps[-1].text
    shared = [step for step in steps if torch.equal(text[:, : step.text.shape[1]], step.text)]
    found = dict(zip(map(id, shared), against_no_cache(model, call, text, shared, modules), strict=True))
    for step in steps:
        logits = found.get(id(step), {}).get(LOGITS)
        if step.text is not text and (logits is None or logits.wrong):
            (found[id(step)],) = against_no_cache(model, call, step.text, [step], modules)
            if LOGITS in found[id(step)] and found[id(step)][LOGITS].wrong:
                break
    return [found.get(id(step), {}) for step in steps]


def against_no_cache(
    model: Any, call: Call, text: torch.Tensor, steps: Sequence[Step], modules: Collection[str]
) -> list[Readings]:
    inputs = _inputs_for(model, by_keyword(model, call), text)
    mask = inputs.get("attention_mask") if token_argument(model) != "decoder_input_ids" else None
    starts = [0] * len(text) if mask is None else mask.long().argmax(dim=1).tolist()
    cached: dict[str, tuple[int, Event, torch.Tensor]] = {}

    def run(shadow: Shadow) -> Iterator[Leaves]:
        whole = Step(text, text.shape[1])
        with (
            restoring(model) as shadow.before_write,
            torch.no_grad(),
            noting(model, modules, [whole]),
            shadow,
        ):
            whole.seen[LOGITS] = logits_of(model(**fresh(inputs)))
        leaves: dict[str, torch.Tensor] = {}
        for number, step in enumerate(steps):
            for event in filter(whole.seen.__contains__, step.seen):
                for ours, theirs in _same_tokens(step, whole, event, starts):
                    name = str(len(leaves))
                    cached[name], leaves[name] = (number, event, ours), theirs
        yield leaves

    try:
        (expected,) = expect(run)
    except Exception as error:
        reason = f"on {text.shape[1]} tokens, with {str(Failure.of(error)).rstrip('.')}"
        raise SetupError(f"The model fails with no cache too, {reason}. Try fewer steps.") from error
    readings: list[Readings] = [{} for _ in steps]
    for name, (number, event, ours) in cached.items():
        found = replace(
            expected.compare_one(name, ours), name="the output" if event == LOGITS else event.kind
        )
        readings[number][event] = worst([found, readings[number].get(event, found)])
    return readings


def _inputs_for(model: Any, inputs: dict[str, Any], text: torch.Tensor) -> dict[str, Any]:
    name = token_argument(model)
    inputs = inputs | {name: text} | ({"use_cache": False} if "use_cache" in accepted_by(model) else {})
    if name != "decoder_input_ids":
        for key in inputs.keys() & {"attention_mask", "token_type_ids"}:
            more = inputs[key][:, -1:].expand(-1, max(text.shape[1] - inputs[key].shape[1], 0))
            inputs[key] = torch.cat([inputs[key], more], dim=1)[:, : text.shape[1]]
        inputs.pop("position_ids", None)
        inputs |= positions_of(model, inputs["attention_mask"]) if "attention_mask" in inputs else {}
    return inputs


def _same_tokens(
    step: Step, whole: Step, event: Event, starts: list[int]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Views of the step's new tokens in both runs, without the padding."""
    ours, theirs, end = step.seen[event], whole.seen[event], step.text.shape[1]
    count, length = ours.shape[1], whole.text.shape[1]
    if event == LOGITS and theirs.shape[1] == count == 1 and end == length:
        yield ours, theirs  # a model that gives the last token's logits alone
        return
    fits = count in (step.new, 1) and theirs.shape[1] == length and ours.shape[2:] == theirs.shape[2:]
    if not (fits and {len(ours), len(theirs)} <= {1, len(starts)}):
        return
    ours, theirs = (each.expand(len(starts), *each.shape[1:]) for each in (ours, theirs))
    if max(starts) <= end - count:
        yield ours, theirs[:, end - count : end]
        return
    for row, start in enumerate(starts):
        if (first := max(start, end - count)) < end:
            yield ours[row, first - end :], theirs[row, first:end]
