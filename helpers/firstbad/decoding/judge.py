"""Hold each step against the same text in a forward pass with no cache."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from firstbad.decoding.loops import accepted_by, by_keyword, positions_of, token_argument
from firstbad.decoding.steps import LOGITS, Event, Step, logits_of, noting
from firstbad.errors import SetupError
from firstbad.locate.compare import Comparison, worst
from firstbad.locate.expected import Leaves
from firstbad.locate.failure import Failure
from firstbad.torch_graphs.problem import Call
from firstbad.torch_graphs.reference import expect
from firstbad.torch_graphs.shadow import Shadow
from firstbad.torch_graphs.state import fresh, restoring

Readings = dict[Event, Comparison]  # of one step, in order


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
