"""Some steps of a tape as the source of a `forward` method. Every small build and every repro runs it."""

import ast
import builtins
import keyword
import linecache
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch

from firstbad.torch_graphs.sizes import Size
from firstbad.torch_graphs.spelling import Speller
from firstbad.torch_graphs.tape import Ref, Step, Tape, nested_leaves

LONGEST_LINE = 96
RESERVED = {
    *keyword.kwlist,
    *dir(builtins),
    *dir(torch.nn.Module()),
    "torch",
    "F",
    "self",
    "model",
    "args",
    "calls",
}
NICER = {
    "__getitem__": "part",
    "float": "y",
    "sum": "total",
    "max": "largest",
    "min": "least",
    "pow": "power",
}


@dataclass(frozen=True)
class Program:
    forward: str
    inputs: dict[str, str]  # value → argument
    held: dict[str, str]  # value → attribute
    objects: dict[str, Any]
    withheld: dict[str, Any] = field(default_factory=dict)  # arguments that `forward` has only a name for

    def module(self, held: dict[str, torch.Tensor]) -> torch.nn.Module:
        source = _letting_go(self.forward)
        file = f"<firstbad program {hash(source):x}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        names = {"__name__": "firstbad_program", "torch": torch, "F": torch.nn.functional, **self.objects}
        exec(compile(source, file, "exec"), names)
        module = type("Repro", (torch.nn.Module,), {"forward": names["forward"]})().eval()
        for value, attribute in self.held.items():
            tensor = held[value]
            register = (
                module.register_parameter
                if isinstance(tensor, torch.nn.Parameter)
                else module.register_buffer
            )
            register(attribute, tensor)
        return module


def _letting_go(source: str) -> str:
    """With a `del` after each variable's last use, or one flat function would keep every activation alive."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    names = [
        (at, x) for at, line in enumerate(function.body) for x in ast.walk(line) if isinstance(x, ast.Name)
    ]
    assigned = {name.id for _, name in names if isinstance(name.ctx, ast.Store)}
    last_use = {name.id: at for at, name in names if name.id in assigned}
    for name, at in sorted(last_use.items(), key=lambda pair: -pair[1]):
        if at + 1 < len(function.body) and not isinstance(function.body[at], ast.Return):
            function.body.insert(at + 1, ast.Delete([ast.Name(name, ast.Del())]))
    return ast.unparse(function) + "\n"


def reads_of(step: Step) -> list[str]:
    return [each.name for each in nested_leaves((step.args, step.kwargs)) if isinstance(each, Ref | Size)]


def makes_of(step: Step) -> list[str]:
    return [each.name for each in nested_leaves(step.result) if each]


class _Writer:
    def __init__(self, tape: Tape, steps: Sequence[Step], outputs: Sequence[str]) -> None:
        self.tape, self.steps, self.outputs = tape, steps, outputs
        self.uses = Counter([*(name for step in steps for name in reads_of(step)), *outputs])
        self.written = {storage for step in steps for storage in step.writes}
        self.text: dict[str, str] = {}  # value → how to refer to it
        self.taken: Counter[str] = Counter()
        self.speller = Speller(self.text.__getitem__)

    def variable(self, value: str) -> str:
        hint = value.rpartition("#")[0]
        hint = re.sub(r"\W", "_", NICER.get(hint, hint)).strip("_").lower()
        hint = hint if hint.isidentifier() and hint not in RESERVED else "y"
        self.taken[hint] += 1
        name = hint if self.taken[hint] == 1 else f"{hint}{self.taken[hint]}"
        if name != hint and self.taken[name]:
            return self.variable(value)
        self.taken[name] = self.taken[name] or 1
        return name

    def statements(self, step: Step, later: Sequence[Step]) -> list[str]:
        if step.name == "__bool__":
            return [f"if {self.speller.literal(step.args[0])}:", "    pass"]
        call = self.speller.call(step)
        if not any(self.uses[name] for name in makes_of(step)):
            return [call]
        if isinstance(step.result, Ref) and self._can_inline(step, later) and len(call) < LONGEST_LINE - 30:
            self.text[step.result.name] = call
            return []
        return [f"{self._target(step.result)} = {call}"]

    def _target(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"({''.join(self._target(each) + ', ' for each in result)})"
        if result is None or not self.uses[result.name]:
            return "_"
        self.text[result.name] = self.variable(result.name)
        return self.text[result.name]

    def _can_inline(self, step: Step, later: Sequence[Step]) -> bool:
        """A value used once, further along the same line of the user's code, needs no name."""
        if step.has_effect or self.uses[step.result.name] != 1:
            return False
        for other in later:
            if (other.place, other.autocast) != (step.place, step.autocast):
                return False
            if Ref(step.result.name) in [
                x for x in nested_leaves((other.args, other.kwargs)) if type(x) is Ref
            ]:
                return True
            if other.has_effect:
                return False
        return False


def write_program(
    tape: Tape, steps: Sequence[Step], outputs: Sequence[str], private: Collection[str]
) -> Program:
    """Inputs in `private` are copied before they are written to, and the copies are returned last."""
    writer = _Writer(tape, steps, outputs)
    made = {name for step in steps for name in makes_of(step)}
    outside = [
        name for name in dict.fromkeys(name for step in steps for name in reads_of(step)) if name not in made
    ]
    held = {name: writer.variable(name) for name in outside if name in tape.held}
    activations = [name for name in outside if name not in held]
    inputs = {name: writer.variable(name if name in tape.inputs else "x#") for name in activations}
    writer.text |= inputs | {name: f"self.{attribute}" for name, attribute in held.items()}

    lines = [f"{inputs[name]} = {inputs[name]}.clone()" for name in private]
    for autocast, run in groupby(enumerate(steps), key=lambda pair: pair[1].autocast):
        block = [line for at, step in run for line in writer.statements(step, steps[at + 1 : at + 30])]
        if autocast and block:
            block = [
                f"with torch.autocast({autocast[0]!r}, {autocast[1]}):",
                *(f"    {line}" for line in block),
            ]
        lines += block
    returned = [writer.text[name] for name in outputs]
    if len(returned) == 1 and lines and lines[-1].startswith(f"{returned[0]} = "):
        returned = [lines.pop().partition(" = ")[2]]
    lines += [f"return {', '.join(returned)}"] * bool(returned)
    source = "\n    ".join([f"def forward({', '.join(['self', *inputs.values()])}):", *lines])
    return Program(ast.unparse(ast.parse(source)) + "\n", inputs, held, writer.speller.objects)
