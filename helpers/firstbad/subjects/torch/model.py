"""The user's whole torch model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from types import FrameType, MethodType
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.judge.leaves import Gradient, Nothing, Opaque, SideEffect, leaves
from firstbad.judge.outcomes import CLEARLY_WRONG, Failure, Verdict, shorten, user_line
from firstbad.monitor import monitoring
from firstbad.search.contracts import Backend, Graph
from firstbad.search.recipe import module_source
from firstbad.subjects.torch.hooks import EachOperation, each_module
from firstbad.subjects.torch.problem import MOST_NAMED, Call, Mode, TorchProblem
from firstbad.subjects.torch.shadow import Shadow
from firstbad.subjects.torch.state import fresh, frozen, private_copy, restoring, state_of
from firstbad.subjects.torch.tape import is_loaded_program
from firstbad.subjects.torch.tape_graph import TapeGraph
from firstbad.torch_compat import (
    compile_settings,
    compiled_call,
    compiled_entry,
    mark_dynamic,
    new_graph_caches,
    not_compiling,
)
from firstbad.torch_settings import random_state
from firstbad.workers import CannotSend

SAME_DRAWS = (
    "The model draws random numbers, so both sides were given the same ones. "
    "On Inductor that takes fallback_random, and its own generator is not judged."
)


@dataclass
class Visit:
    """One call of one module."""

    name: str
    parent: str | None
    call: Call
    output: Any = None


@dataclass(frozen=True)
class Resized:
    """The dynamic dimensions that the user's own calls never vary."""

    dims: str
    call: int | None  # the call that was added to vary them, if the model takes one


class _Holder(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs)


class TorchModel(TorchProblem):
    compiled_with: Mapping[str, Mapping[str, Any]] = {}  # the settings of each module that came compiled
    uncompiling: Sequence[str] = ()  # the code that turns the user's object into `model`
    calls_compiled: Mapping[str, Any] | None = (
        None  # the settings of the first compiled function that it calls
    )
    resized: Resized | None = None
    is_random = False

    def check_reference(self) -> None:
        """Raise SetupError for a model that no backend could be judged on."""
        generators = random_state()[1:]  # Python's own is put back for each run
        try:
            with monitoring(self._note_compiled) as monitor:
                monitor(compiled_entry())
                expected = self.expected()
        except Exception as error:
            failure = Failure.of(error)
            source, _ = user_line(failure.trace)
            at = f" at {shorten(source)}" if source else ""
            advice = "No backend is to blame: check that the inputs fit the model."
            raise SetupError(
                f"The model fails in eager{at}, with {str(failure).rstrip('.')}. {advice}"
            ) from error
        outputs = [
            leaf for each in expected for name, leaf in each.eager.items() if not isinstance(name, SideEffect)
        ]
        if not self._changed and all(isinstance(leaf, Nothing | Opaque) for leaf in outputs):
            raise SetupError("The model returns no tensor or number, so there is nothing to compare.")
        if self.mode.gradients and not any(isinstance(x, Gradient) for each in expected for x in each.eager):
            raise SetupError("No tensor is left with a gradient in eager, so there is none to judge.")
        if generators != random_state()[1:]:
            self.check_repeats()
        # A backend can keep its state out of sight, or freeze it, but the next call shows that.
        if self._python_writes or (self._changed and not self.stateless):
            self._call_in_turn(2)
        if len(self.calls) - 1 in self._python_writes:
            self._call_in_turn(3)  # Dynamo takes a number for a variable only once it has changed

    def _note_compiled(self, frame: FrameType) -> None:
        if self.calls_compiled is None and (found := compiled_call(frame)):
            self.calls_compiled = found[1]

    def _call_in_turn(self, count: int) -> None:
        """Have at least that many calls, each of which finds the state that the last one left."""
        if len(self.calls) >= count and not self.starts_afresh:
            return
        before = self.calls, self._expected, self.starts_afresh
        self.calls = self.calls + [_with_other_values(self.calls[0])] * (count - len(self.calls))
        self._expected, self.starts_afresh = None, False
        try:
            self.expected()
        except Exception:
            self.calls, self._expected, self.starts_afresh = before  # such as a cache that is now full

    def replace_calls(self, calls: list[Call]) -> None:
        self.calls, self._expected = calls, None

    def in_mode(self, mode: Mode) -> "TorchModel":
        changed = self.with_module(self.model)
        vars(changed).pop("_visits", None)
        changed.mode, changed._covered = mode, None
        return changed

    @property
    def is_training(self) -> bool:
        """A loaded program says that it is, whatever its model was."""
        tensors = [*state_of(self.model).values(), *self.calls[0].tensors().values()]
        is_in_train_mode = self.model.training and not is_loaded_program(self.model)
        return is_in_train_mode and any(each.requires_grad for each in tensors)

    def draws_random_numbers(self) -> bool:
        call = fresh(self.calls[0])
        with restoring(self.model) as before_write, not_compiling(), Mode(is_seeded=True).calling():
            before = random_state()[2:]
            with (
                suppress(Exception),
                EachOperation(lambda op, args, kwargs: op(*args, **kwargs), before_write),
            ):
                self.model(*call.args, **call.kwargs)
            return random_state()[2:] != before

    def with_module(self, module: torch.nn.Module) -> "TorchModel":
        """The same calls, on a model that has been changed."""
        changed = copy.copy(self)
        changed.model, changed._expected = module, None
        return changed

    def _repeats(self) -> bool:
        runs = self.run_eager(Shadow(widens=False))
        again = [{name: frozen(leaf) for name, leaf in found.items()} for found in runs]
        return Verdict.of(self.expected(), again).outcome == "clean"

    def check_repeats(self) -> None:
        if not self._repeats():
            is_training = any(each.training for each in self.model.modules())
            advice = "Call model.eval() first." if is_training else "Pass the random values in as inputs."
            raise SetupError(
                f"The model is random: two eager runs differ, so no backend is to blame. {advice}"
            )

    def check_arrival(self) -> None:
        """In a fresh process. The model may depend on something that stayed behind."""
        if not self._repeats():
            raise CannotSend("it gives another result in a fresh process")

    def weight_count(self) -> int:
        return sum(each.numel() for each in self.model.parameters())

    def notes(self) -> list[str]:
        notes = []
        if self.starts_afresh and self._changed:
            state = ", ".join(sorted(self._changed)[:3])
            notes.append(
                f"The model writes to its state ({state}). The export has none, so only outputs count."
            )
        if self.is_random:
            notes.append(SAME_DRAWS)
        if self._python_writes and len(self.calls) > 1:
            notes.append("The model keeps state in Python, so it is called more than once on the same build.")
        if unread := self.unread():
            notes.append(f"Not compared, since they cannot be read: {', '.join(unread[:MOST_NAMED])}.")
        return notes

    def graph(self, call: int, backend: Backend) -> Graph:
        return TapeGraph(self, call, backend.traits.traces_as)

    def has_module(self, name: str) -> bool:
        return not is_loaded_program(self.model)

    @cached_property
    def _visits(self) -> list[list[Visit]]:
        visits = []
        for call in map(fresh, self.calls):
            with restoring(self.model), self.mode.calling(), not_compiling(), _visiting(self.model) as found:
                self.model(*call.args, **call.kwargs)
            visits.append(found)
        return visits

    def called_by(self, module: str) -> Sequence[str]:
        return list(dict.fromkeys(visit.name for visit in self._visits[0] if visit.parent == module))

    def part(self, module: str) -> TorchProblem:
        if not module:
            return self
        calls = [next((v.call for v in visits if v.name == module), None) for visits in self._visits]
        inner = self.model.get_submodule(module)
        # An export keeps a buffer that the outermost module replaces, and may lose an inner one's.
        is_nested = any(name.startswith(f"{module}.") for name in self._changed)
        calls_of_it = mark_varying(list(filter(None, calls)))
        part = TorchProblem(
            _Holder(inner) if is_nested else inner, calls_of_it, None, self.stateless, self.mode
        )
        part.starts_afresh = self.starts_afresh
        return part

    def watch_modules(self, backend: Backend) -> Mapping[str, Verdict]:
        try:
            untouched = private_copy(self.model)  # the backend may change the model that it is given
            with new_graph_caches(), torch.no_grad():
                model, compiled = self.build(backend)
                with _visiting(compiled if isinstance(compiled, torch.nn.Module) else model) as visits:
                    for call in map(fresh, self.calls):
                        compiled(*call.args, **call.kwargs)
        except Exception:
            return {}  # this backend does not run the model's modules
        modules = dict(untouched.named_modules())
        guilty: dict[str, Verdict] = {}
        for visit in visits:
            try:
                (expected,) = TorchProblem(modules[visit.name], [visit.call], stateless=True).expected()
            except Exception:
                continue
            comparison = expected.compare(leaves(visit.output))
            if comparison.wrong and visit.name:
                guilty.setdefault(visit.name, Verdict("wrong", comparison))
        innermost = {
            name: trial for name, trial in guilty.items() if not any(x.startswith(f"{name}.") for x in guilty)
        }
        return {name: trial for name, trial in innermost.items() if trial.excess > CLEARLY_WRONG} or innermost


def _with_other_values(call: Call) -> Call:
    """The same values twice can hide a lost state, as in attention. Masks and ids stay as they are."""
    for tensor in (call := fresh(call)).tensors().values():
        with suppress(RuntimeError):  # such as an expanded tensor
            if tensor.is_floating_point() and (tensor != tensor.round()).any():
                tensor.detach().mul_(0.875)
    return call


@contextmanager
def _visiting(model: torch.nn.Module) -> Iterator[list[Visit]]:
    """Note the inputs and output of each module call."""
    visits: list[Visit] = []
    running: list[Visit] = []

    @torch.compiler.disable
    def enter(name: str, _: torch.nn.Module, args: Any, kwargs: Any) -> None:
        running.append(Visit(name, running[-1].name if running else None, fresh(Call(args, kwargs))))
        visits.append(running[-1])

    @torch.compiler.disable
    def leave(_: str, output: Any) -> None:
        running.pop().output = fresh(output)

    with each_module(getattr(model, "_orig_mod", model).named_modules(), enter, leave):
        yield visits


def mark_varying(calls: Sequence[Call]) -> list[Call]:
    """Copies of the calls, with each dimension that differs between them marked as dynamic."""
    calls = [fresh(call) for call in calls]
    tensors = [call.tensors() for call in calls]
    for name in tensors[0]:
        versions = [each[name] for each in tensors if name in each]
        if len({each.ndim for each in versions}) == 1:
            sizes = zip(*(each.shape for each in versions), strict=True)
            dims = [dim for dim, seen in enumerate(sizes) if len(set(seen)) > 1]
            for each in versions:
                mark_dynamic(each, dims)
    return calls


# A model that comes compiled, in whole or in part: the plain model inside it, and the settings it had.

INSIDE = "_torchdynamo_orig_callable"


class Uncompiled:
    """The user's object stays as it is. `model` shares its weights."""

    def __init__(self, given: Any) -> None:
        self.settings: dict[str, dict[str, Any]] = {}  # by module; "" is the whole
        self.code: list[str] = []  # does the same to `model` in place, and nothing to a plain one
        self._copies: dict[torch.nn.Module, torch.nn.Module] = {}
        if not isinstance(given, torch.nn.Module) and self._is_compiled("", given):
            self.code.append(f'model = getattr(model, "{INSIDE}", model)')
            given = getattr(given, INSIDE)
        self.model = self._plain(given, "") if isinstance(given, torch.nn.Module) else given

    def _is_compiled(self, name: str, value: Any) -> bool:
        if (settings := compile_settings(value)) is not None:
            self.settings.setdefault(name, settings)
        return settings is not None

    def _plain(self, module: Any, name: str) -> torch.nn.Module:
        source = module_source(name)
        while self._is_compiled(name, module):  # torch.compile(module)
            inner, (parent, _, child) = f'getattr({source}, "_orig_mod", {source})', name.rpartition(".")
            is_attribute = source == f"{module_source(parent)}.{child}" or not name
            swapped = f'{module_source(parent)}.add_module("{child}", {inner})'
            self.code.append(f"{source} = {inner}" if is_attribute else swapped)
            module = module._orig_mod
        if module in self._copies:
            return self._copies[module]
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        changes: dict[str, Any] = {}
        if self._is_compiled(name, getattr(module, "_compiled_call_impl", None)):  # module.compile()
            self.code.append(f"{source}._compiled_call_impl = None")
            changes["_compiled_call_impl"] = None
        if self._is_compiled(name, forward := getattr(module, "forward", None)):
            inner, changes["forward"] = (
                f'getattr({source}.forward, "{INSIDE}", {source}.forward)',
                getattr(forward, INSIDE),
            )
            if isinstance(forward, MethodType):  # a decorator in the class
                inner, changes["forward"] = (
                    f"{inner}.__get__({source})",
                    MethodType(changes["forward"], module),
                )
            self.code.append(f"{source}.forward = {inner}")
        children = {
            key: None if x is None else self._plain(x, f"{name}.{key}".lstrip("."))
            for key, x in module._modules.items()
        }
        if any(children[key] is not child for key, child in module._modules.items()):
            changes["_modules"] = children
        vars(twin).update(changes)
        for key, value in vars(twin).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(twin)[key] = MethodType(value.__func__, twin)
        return self._copies.setdefault(module, twin if changes else module)
