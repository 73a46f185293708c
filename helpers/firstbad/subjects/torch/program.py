"""Some steps of a tape as the source of a `forward` method. Every small build and every repro runs it."""

import ast
import builtins
import inspect
import keyword
import linecache
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch

from firstbad.search.stand_ins import LONGEST_LIST, is_plain, numpy_source, stand_in
from firstbad.subjects.torch.tape import HOOK, Ref, Size, Step, Tape, nested_leaves, nested_map
from firstbad.torch_compat import OpOverload, OpPacket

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
            if (other.place, _contexts(other)) != (step.place, _contexts(step)):
                return False
            if Ref(step.result.name) in [
                x for x in nested_leaves((other.args, other.kwargs)) if type(x) is Ref
            ]:
                return True
            if other.has_effect:
                return False
        return False


def _contexts(step: Step) -> str:
    autocast = [f"torch.autocast({step.autocast[0]!r}, {step.autocast[1]})"] if step.autocast else []
    return ", ".join([*autocast, "torch.no_grad()"] if step.stops_gradients else autocast)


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
    for contexts, run in groupby(enumerate(steps), key=lambda pair: _contexts(pair[1])):
        block = [line for at, step in run for line in writer.statements(step, steps[at + 1 : at + 30])]
        lines += [f"with {contexts}:", *(f"    {line}" for line in block)] if contexts and block else block
    returned = [writer.text[name] for name in outputs]
    if len(returned) == 1 and lines and lines[-1].startswith(f"{returned[0]} = "):
        returned = [lines.pop().partition(" = ")[2]]
    lines += [f"return {', '.join(returned)}"] * bool(returned)
    source = "\n    ".join([f"def forward({', '.join(['self', *inputs.values()])}):", *lines])
    return Program(ast.unparse(ast.parse(source)) + "\n", inputs, held, writer.speller.objects)


# One recorded call as the Python that a person would write for it.

OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@", "pow": "**",
    "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
HOMES = {"F": torch.nn.functional, "torch": torch, "torch._C._nn": torch._C._nn, "torch._VF": torch._VF}
CASTS = {"float", "half", "double", "bfloat16", "long", "int", "bool", "byte", "type", "type_as"}


def aten_name(name: str) -> str | None:
    """The name that torch's own documents and logs use for a function or method, if it has one."""
    plain = "to" if name in CASTS else "item" if name in ("__bool__", "__int__", "__float__") else name
    if plain.startswith("__"):
        plain = {"__rsub__": "rsub", "__rdiv__": "div", "__rtruediv__": "div"}.get(name, "")
    return f"aten.{plain}" if plain and hasattr(torch.ops.aten, plain) else None


def op_name(step: Step) -> str:
    if isinstance(step.function, OpOverload):
        return str(step.function.overloadpacket)
    if isinstance(owner := getattr(step.function, "__self__", None), type) and step.name == "apply":
        return f"{owner.__name__}.apply"
    if step.name == HOOK:
        return f"Tensor.{HOOK}"
    return aten_name(step.name) or (step.lowered[-1] if step.lowered else f"aten.{step.name.strip('_')}")


class Speller:
    def __init__(self, value: Callable[[str], str]) -> None:
        self._value = value
        self.objects: dict[str, Any] = {}  # what has no spelling. A script needs its source

    def call(self, step: Step) -> str:
        name, function = step.name, step.function
        if name in ("__getitem__", "__setitem__"):
            target = f"{self.literal(step.args[0])}[{self._index(step.args[1])}]"
            return target if name == "__getitem__" else f"{target} = {self.literal(step.args[2])}"
        args = [self.literal(each) for each in step.args]
        defaults = _defaults(function)
        kwargs = [
            f"{key}={self.literal(value)}"
            for key, value in step.kwargs.items()
            if not (key in defaults and type(value) is type(defaults[key]) and value == defaults[key])
        ]
        if function.__name__ == "__get__":
            return f"{args[0]}.{name}"
        if not _is_method(function):
            return f"{self._function(function)}({', '.join(args + kwargs)})"
        bare = name.strip("_") if name.startswith("__") else name
        if len(args) == 2 and not kwargs and bare in OPERATORS:
            return f"({args[0]} {OPERATORS[bare]} {args[1]})"
        if len(args) == 2 and name.startswith("__r") and bare[1:] in OPERATORS:
            return f"({args[1]} {OPERATORS[bare[1:]]} {args[0]})"
        if bare in ("neg", "invert"):
            return f"({'-' if bare == 'neg' else '~'}{args[0]})"
        if name in ("__int__", "__float__", "__index__"):
            return f"{'float' if bare == 'float' else 'int'}({args[0]})"
        return f"{args[0]}.{name}({', '.join(args[1:] + kwargs)})"

    def _function(self, function: Any) -> str:
        if isinstance(function, OpOverload | OpPacket):
            return f"torch.ops.{function}"
        name = function.__name__
        if name == "apply" and isinstance(function.__self__, type):
            return f"{self._object(function.__self__)}.apply"
        for prefix, home in HOMES.items():
            if getattr(home, name, None) is function:
                return f"{prefix}.{name}"
        resolved = torch.overrides.resolve_name(function)
        return resolved.replace("torch.nn.functional.", "F.") if resolved else self._object(function)

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if not isinstance(index, slice):
            return self.literal(index)
        start, stop, step = (
            "" if each is None else self.literal(each) for each in (index.start, index.stop, index.step)
        )
        return f"{start}:{stop}" + (f":{step}" if step else "")

    def literal(self, value: Any) -> str:
        match value:
            case Ref(name):
                return self._value(name)
            case Private(name):
                return name
            case Size():
                return value.code(self._value(value.name))
            case list():
                return f"[{', '.join(map(self.literal, value))}]"
            case tuple():
                return f"({''.join(f'{self.literal(each)}, ' for each in value)})"
            case slice():
                return f"slice{self.literal((value.start, value.stop, value.step))}"
            case np.generic():
                return self.literal(value.item())
            case float() if not math.isfinite(value):
                return f"float('{value}')"
            case bool() | int() | float() | complex():
                return f"({value!r})"
            case None | str() | torch.dtype() | torch.layout() | torch.memory_format():
                return repr(value)
            case torch.device():
                return repr(str(value))
        return "..." if value is Ellipsis else self._object(value)

    def _object(self, value: Any) -> str:
        name = f"object_{len(self.objects)}"
        self.objects[name] = value
        return name


def _is_method(function: Any) -> bool:
    if isinstance(function, OpOverload | OpPacket):
        return False
    owner = getattr(function, "__objclass__", None)
    return owner is torch._C.TensorBase or getattr(function, "__module__", None) == "torch._tensor"


def _defaults(function: Any) -> dict[str, Any]:
    """torch's Python functions hand on every default as a keyword."""
    if not inspect.isfunction(inspect.unwrap(function)):  # `**` wraps a builtin, which has no signature
        return {}
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


# The plain Python arguments of recorded calls that a repro must not hold. They reach a call through
# `.item()`, `.tolist()`, an attribute or an input, and so may be the user's data.

SCALARS = (int, float, complex, str, bytes, np.generic)
MOST_PARTS = 16  # a slice may start at the nth part of its own size


@dataclass(frozen=True)
class Private:
    """Spelt as its name, which a repro replaces."""

    name: str


def withhold(tape: Tape, steps: Sequence[Step]) -> tuple[list[Step], dict[str, Any]]:
    """The steps with a Private for each such argument, and the values by those names."""
    sizes = {size for layout in tape.layouts.values() for size in layout.shape}
    values: dict[str, Any] = {}

    def shareable(step: Step) -> Step:
        made = [tape.layouts[x.name] for x in nested_leaves(step.result) if x and x.name in tape.layouts]
        bounds = {part * size for each in made for size in each.shape for part in range(MOST_PARTS)}
        known = sizes | bounds if step.is_view else sizes
        is_torchs_own = all(op.startswith(("aten.", "prims.")) for op in step.lowered)

        def is_public(value: Any) -> bool:
            is_mode = isinstance(value, str) and is_torchs_own  # or an equation
            return is_mode or value in step.literals or is_plain(value, known)

        def change(value: Any) -> Any:
            parts = nested_leaves(value)
            if isinstance(value, list | tuple) and _is_an_array(value, parts):
                is_short = len(parts) <= LONGEST_LIST or (len(parts) == len(value) and step.is_view)
                is_private = not (all(map(is_public, parts)) if is_short else step.literals >= set(parts))
            elif isinstance(value, list | tuple):
                return type(value)(map(change, value))
            elif isinstance(value, slice):
                return nested_map(change, value)
            else:
                is_private = isinstance(value, SCALARS) and not is_public(value)
            if not is_private:
                return value
            plain = nested_map(lambda x: x.item() if isinstance(x, np.generic) else x, value)
            name = next((name for name, x in values.items() if repr(x) == repr(plain)), None)
            values[name := name or f"private_{len(values)}"] = plain
            return Private(name)

        return replace(
            step, args=tuple(map(change, step.args)), kwargs={k: change(x) for k, x in step.kwargs.items()}
        )

    return list(map(shareable, steps)), values


def _is_an_array(value: Any, parts: list[Any]) -> bool:
    """A list of numbers, or of such lists. A tuple that holds lists is an index."""
    is_flat = not any(isinstance(each, list | tuple | slice) for each in value)
    if not all(isinstance(each, int | float | np.number) for each in parts):
        return False
    return is_flat or (
        isinstance(value, list)
        and all(isinstance(row, list | tuple) and _is_an_array(row, nested_leaves(row)) for row in value)
        and len({np.shape(row) for row in value}) == 1
    )


def stand_in_for(value: Any, seed: int) -> Any:
    if not isinstance(value, list | tuple):
        return stand_in(value)
    if len(nested_leaves(value)) <= LONGEST_LIST and all(type(x) is int for x in nested_leaves(value)):
        return nested_map(stand_in, value)  # perhaps a shape, whose other sizes must stay
    drawn = eval(numpy_source(np.array(value), seed), {"np": np, "rng": np.random.default_rng(seed)})
    return type(value)(nested_map(lambda x: stand_in(x) if type(x) is float else x, drawn.tolist()))
