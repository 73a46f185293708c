"""The loops that decode, and how the steps of any loop are watched from inside the model."""

import copy
import functools
import inspect
import json
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from firstbad.checks import run_in_bounds
from firstbad.errors import SetupError
from firstbad.judge.outcomes import Failure, user_line
from firstbad.subjects.torch.hooks import EachOperation, Place, each_module, line_of, locating
from firstbad.subjects.torch.problem import Call
from firstbad.subjects.torch.state import fresh, restoring, tensors_in
from firstbad.torch_settings import own_random_state

Loop = Callable[..., Any]  # (model, *args, **kwargs)
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def accepted_by(model: torch.nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def by_keyword(model: torch.nn.Module, call: Call) -> dict[str, Any]:
    return dict(zip(accepted_by(model), call.args, strict=False)) | call.kwargs


def token_argument(model: Any) -> str:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return "decoder_input_ids"
    return "input_ids" if "input_ids" in accepted_by(model) else accepted_by(model)[0]


def with_a_start_token(model: Any, call: Call) -> Call:
    """`generate` starts a decoder by itself, so people leave its input out. A plain forward pass needs it."""
    inputs = by_keyword(model, call)
    if token_argument(model) != "decoder_input_ids" or "decoder_input_ids" in inputs:
        return call
    first = next(iter(call.tensors().values()))
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return Call((), inputs | {"decoder_input_ids": first.new_full((len(first), 1), start, dtype=torch.long)})


def padded_on_the_left(model: torch.nn.Module, call: Call) -> Call:
    """The call itself, unless some row ends in padding, after which no model can go on."""
    inputs, name = by_keyword(model, call), token_argument(model)
    mask = inputs.get("attention_mask") if name != "decoder_input_ids" else None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask[:, -1].all():
        return call
    order = mask.long().argsort(dim=1, stable=True)
    moved = {key: x.gather(1, order) for key, x in inputs.items() if getattr(x, "shape", None) == mask.shape}
    return Call((), inputs | moved)


@dataclass(frozen=True)
class Generate:
    cache: str | None  # None is no cache at all
    steps: int

    def setting(self, model: Any) -> str:
        """The code that chooses the cache. It is run here, and shown as the workaround."""
        if self.cache is None:
            return "model.generation_config.use_cache = False"
        # Before transformers 4.56, the static cache of a model with sliding windows has a name of its own.
        static = "hybrid" if getattr(model.config, "cache_implementation", None) == "hybrid" else "static"
        kind = json.dumps(static) if self.cache == "static" else None
        return f"model.generation_config.cache_implementation = {kind}"

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        model.generation_config = config = copy.deepcopy(model.generation_config)
        config.use_cache = config.disable_compile = True
        config.eos_token_id = None
        exec(self.setting(model), {"model": model})
        special = [x for name, x in vars(model.config).items() if "token_i" in name and isinstance(x, int)]

        def any_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A model's own choices often repeat, and a repeated token hides a mixed-up cache.
            scores = torch.rand_like(scores)
            scores[:, [each for each in special if 0 <= each < scores.shape[1]]] = 0
            return scores

        from transformers import LogitsProcessorList

        inputs = by_keyword(model, Call(args, kwargs)) | {"use_cache": config.use_cache}
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        model.generate(
            **inputs,
            **plain,
            max_new_tokens=self.steps + 1,
            logits_processor=LogitsProcessorList([any_token]),
        )


@dataclass(frozen=True)
class HandOnTheCache:
    """For a model that returns its cache, to be given back with the next token."""

    steps: int

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        accepted, tokens = accepted_by(model), token_argument(model)
        inputs = by_keyword(model, Call(args, kwargs))
        if "use_cache" in accepted:
            inputs["use_cache"] = True
        name = next((each for each in CACHE_ARGUMENTS if each in accepted), None)
        if name is None:
            raise SetupError(
                "The model has no `generate`, and its forward takes no `past_key_values`. "
                'In Python, give your own loop: diagnose(model, inputs, backend="decode", loop=...).'
            )
        prompt, mask = inputs[tokens], inputs.get("attention_mask")
        for _ in range(self.steps + 1):
            if mask is not None:
                positions = positions_of(model, mask)
                inputs |= {
                    "attention_mask": mask,
                    **{k: x[:, -inputs[tokens].shape[1] :] for k, x in positions.items()},
                }
                mask = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
            output = model(**inputs)
            fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
            returned = next((fields[each] for each in CACHE_ARGUMENTS if each in fields), None)
            inputs[name] = output[1] if returned is None else returned
            inputs[tokens] = torch.randint_like(prompt[:, :1], int(prompt.max()) + 1)


def positions_of(model: torch.nn.Module, mask: torch.Tensor) -> dict[str, torch.Tensor]:
    if mask.all() or "position_ids" not in accepted_by(model):
        return {}
    return {"position_ids": (mask.long().cumsum(dim=1) - 1).clamp(min=0)}


# Watch any loop from inside the model: each call is a step, and the tokens fed so far are its text.


class Event(NamedTuple):
    kind: Literal["positions", "input", "output"]
    module: str
    visit: int = 1


LOGITS = Event("output", "")
COPIES = (torch.ops.aten.clone, torch.ops.aten._unsafe_view, torch.ops.aten._to_copy)


@dataclass
class Step:
    text: torch.Tensor  # (batch, tokens): all that the model has been fed, this step's tokens included
    new: int  # how many of them this step fed
    seen: dict[Event, torch.Tensor] = field(default_factory=dict)  # in order; each is (batch, tokens, ...)
    story: list[Event | tuple[str, Place]] = field(default_factory=list)  # with the operations between them
    raised_in: tuple[str, Place] | None = None


def layers_of(model: torch.nn.Module) -> list[str]:
    """The members of its outermost lists of modules or, if it has none, its children."""
    layers: list[str] = []
    for name, module in model.named_modules():
        is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
        if is_list and not any(f"{name}.".startswith(f"{layer}.") for layer in layers):
            layers += [f"{name}.{child}".lstrip(".") for child, _ in module.named_children()]
    return layers or [name for name, _ in model.named_children()]


def logits_of(output: Any) -> torch.Tensor:
    has_logits = isinstance(output, Mapping) and "logits" in output
    floats = (
        x
        for x in tensors_in(output["logits"] if has_logits else output, "").values()
        if x.is_floating_point()
    )
    if (logits := next(floats, None)) is None or logits.ndim < 2:
        raise SetupError("The model returns no logits, so its decoding cannot be judged.")
    return logits[:, None] if logits.ndim == 2 else logits


def _states(value: Any) -> torch.Tensor | None:
    """The hidden states, out of a module's arguments or results."""
    parts = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple)
        else [value]
    )
    return next((x for x in parts if torch.is_tensor(x) and x.is_floating_point() and x.ndim > 2), None)


@contextmanager
def noting(model: torch.nn.Module, modules: Collection[str], running: list[Step]) -> Iterator[None]:
    """Add what those modules take and give to the step that is running, if one is."""
    visits: Counter[Any] = Counter()

    def note(kind: Any, module: str, tensor: Any) -> None:
        if running and isinstance(tensor, torch.Tensor) and tensor.ndim > 1:
            visits[id(running[0]), kind, module] += 1
            event = Event(kind, module, visits[id(running[0]), kind, module])
            running[0].seen[event] = tensor.clone()
            running[0].story.append(event)

    def enter(name: str, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        given = by_keyword(module, Call(args, kwargs))
        note("positions", name, given.get("position_ids"))
        note("input", name, _states(given))

    def leave(name: str, output: Any) -> None:
        note("output", name, _states(output))

    with each_module(((name, model.get_submodule(name)) for name in modules), enter, leave, as_given=False):
        yield


def watch(
    loop: Loop, model: torch.nn.Module, call: Call, modules: Collection[str], operations_of: int | None = None
) -> tuple[list[Step], Failure | None]:
    """The loop's steps, and the failure that ended it. The story of one step can hold its operations too."""
    steps: list[Step] = []
    running: list[Step] = []
    unfinished = ""  # the operation that is running
    forward, name, on_gpu = model.forward, token_argument(model), torch.cuda.is_initialized()
    # Taken now: on some releases the cache is a module too, which `generate` attaches to the model.
    names = {id(module): path for path, module in model.named_modules()}

    def visit(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal unfinished
        unfinished = str(op.overloadpacket)
        # A CPU raises on the spot, and a GPU must be stopped before its assert.
        result = run_in_bounds(op, args, kwargs, here) if on_gpu else op(*args, **kwargs)
        if len(steps) - 1 == operations_of and not op.is_view and op.overloadpacket not in COPIES:
            stack = takewhile(
                lambda x: x[0].f_code.co_name != "_stepping", traceback.walk_stack(sys._getframe())
            )
            running[0].story.append(_in_a_cache(here(), reversed(list(stack))) or (unfinished, here()))
        unfinished = ""
        return result

    @functools.wraps(forward)
    def _stepping(*args: Any, **kwargs: Any) -> Any:
        steps.append(step := _next_step(steps, by_keyword(model, Call(args, kwargs)).get(name)))
        running.append(step)
        try:
            with EachOperation(visit):
                output = forward(*args, **kwargs)
        except Exception as error:
            step.raised_in = _where_raised(names, error, unfinished)
            raise
        finally:
            running.clear()
        step.seen[LOGITS] = logits_of(output).clone()
        step.story.append(LOGITS)
        return output

    call = fresh(call)
    with (
        restoring(model),
        own_random_state(),
        torch.no_grad(),
        locating(model, sys._getframe()) as here,
        noting(model, modules, running),
    ):
        torch.manual_seed(0)
        model.forward = _stepping
        try:
            loop(model, *call.args, **call.kwargs)
        except Exception as error:
            return steps, Failure.of(error)
    return steps, None


def _next_step(steps: list[Step], tokens: Any) -> Step:
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise SetupError("Decoding needs a model that is given token ids, of shape (batch, tokens).")
    text = steps[-1].text if steps else tokens[:, :0]
    if len(text) != len(tokens):
        raise SetupError("The batch changed between steps. Give a loop that keeps its rows.")
    starts_over = tokens.shape[1] > text.shape[1] and torch.equal(tokens[:, : text.shape[1]], text)
    return Step(tokens.clone() if starts_over else torch.cat([text, tokens], dim=1), tokens.shape[1])


def _in_a_cache(place: Place, frames: Iterable[tuple[FrameType, int]]) -> tuple[str, Place] | None:
    """A cache's method counts as one operation, at the line that calls it. Frames come outermost first."""
    for (caller, line), (frame, _) in pairwise(frames):
        kind = type(frame.f_locals.get("self")).__name__
        if kind.endswith("Cache"):
            return f"{kind}.{frame.f_code.co_name}", Place(place.scope, *line_of(caller, line))
    return None


def _where_raised(names: Mapping[int, str], error: Exception, op: str) -> tuple[str, Place]:
    frames = list(traceback.walk_tb(error.__traceback__))
    owners = (id(frame.f_locals.get("self")) for frame, _ in frames)
    scope = tuple(dict.fromkeys(names[each] for each in owners if each in names))
    place = Place(scope, *user_line("".join(traceback.format_tb(error.__traceback__))))
    return _in_a_cache(place, frames) or (op, place)
