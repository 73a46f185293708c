"""Watch any loop from inside the model: each call is a step, and the tokens fed so far are its text."""

import functools
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from firstbad.checks.index_bounds import run_in_bounds
from firstbad.checks.running import Here, Visiting
from firstbad.decoding.loops import Loop, by_keyword, token_argument
from firstbad.errors import SetupError
from firstbad.locate.failure import Failure
from firstbad.locate.sources import user_line
from firstbad.torch_graphs.places import Place, line_of, locating
from firstbad.torch_graphs.problem import Call
from firstbad.torch_graphs.state import fresh, own_random_state, restoring, tensors_in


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

    def leave(name: str, _: torch.nn.Module, __: Any, output: Any) -> None:
        note("output", name, _states(output))

    with ExitStack() as hooks:
        for name in modules:
            module = model.get_submodule(name)
            hooks.enter_context(
                module.register_forward_pre_hook(functools.partial(enter, name), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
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

    def visit(op: Any, args: Any, kwargs: dict[str, Any], here: Here) -> Any:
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
            with Visiting(visit, here):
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
