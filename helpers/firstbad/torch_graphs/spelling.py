"""One recorded call as the Python that a person would write for it."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from firstbad.torch_graphs.arguments import Private
from firstbad.torch_graphs.sizes import Size
from firstbad.torch_graphs.tape import Ref, Step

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
    if isinstance(step.function, torch._ops.OpOverload):
        return str(step.function.overloadpacket)
    return aten_name(step.name) or (step.lowered[-1] if step.lowered else f"aten.{step.name.strip('_')}")


class Speller:
    def __init__(self, value: Callable[[str], str]) -> None:
        self._value = value
        self.objects: dict[str, Any] = {}  # what has no spelling; a script that needs one cannot stand alone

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
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return f"torch.ops.{function}"
        name = function.__name__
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
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return False
    owner = getattr(function, "__objclass__", None)
    return owner is torch._C.TensorBase or getattr(function, "__module__", None) == "torch._tensor"


def _defaults(function: Any) -> dict[str, Any]:
    """torch's Python functions hand on every default as a keyword."""
    if not inspect.isfunction(inspect.unwrap(function)):  # `**` wraps a builtin, which has no signature
        return {}
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}
