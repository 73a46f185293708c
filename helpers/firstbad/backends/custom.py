"""The user's own callable, as a backend."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any

from firstbad.backends.inductor import Inductor
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend

CALLS = {1: "{}(model)", 2: "{}(model, args)", 3: "{}(model, args, kwargs)"}


@dataclass(frozen=True)
class Custom(Backend):
    name = "custom"
    title = "The backend"
    packages = ()
    flattens = True

    function: Callable[..., Any]

    @property
    def _call(self) -> str:
        parameters = list(inspect.signature(self.function).parameters.values())
        if parameters and parameters[0].name in ("gm", "graph_module"):
            return "torch.compile(model, backend={})"
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        count = max(
            1, sum(each.default is each.empty or each.name in ("args", "kwargs") for each in positional)
        )
        if count not in CALLS:
            raise SetupError("A backend takes (model), (model, args) or (model, args, kwargs).")
        return CALLS[count]

    def build(self, model: Any, args: Any = (), kwargs: Any = None, dynamic_shapes: Any = None) -> Any:
        names = {"backend": self.function, "model": model, "args": args, "kwargs": kwargs or {}}
        exec(f"{self._imports}compiled = {self._call.format('backend')}", names)
        if not callable(names["compiled"]) and not hasattr(names["compiled"], "run"):
            kind = type(names["compiled"]).__name__
            raise SetupError(
                f"The backend returned a {kind}. It must return something to call in the model's place."
            )
        return names["compiled"]

    @property
    def _imports(self) -> str:
        return "import torch\n" * self._call.startswith("torch.")

    def recipe(self, dynamic: bool) -> str:
        """For repro.py alone: the callable's source, and as much of what it uses as can be written down."""
        pieces = dict.fromkeys(_definitions("backend", self.function, set()))
        imports = [piece for piece in pieces if piece.startswith(("import ", "from "))]
        definitions = [piece for piece in pieces if piece not in imports]
        return "\n\n\n".join(
            ["\n".join(imports), *definitions, f"{self._imports}compiled = {self._call.format('backend')}"]
        )

    def warm_up(self) -> None:
        """The callable itself may keep what it is given, so only the compiler that it names is warmed."""
        code = getattr(self.function, "__code__", None)
        if self._imports or (code and "compile" in {code.co_name, *_names(code)}):
            Inductor().warm_up()


def _definitions(name: str, value: Any, seen: set[str]) -> Iterator[str]:
    if name in seen:
        return
    seen.add(name)
    home = inspect.getmodule(value)
    if isinstance(value, ModuleType):
        yield f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    elif isinstance(value, int | float | str | None):
        yield f"{name} = {value!r}"
    elif _is_installed(home) and getattr(home, getattr(value, "__name__", ""), None) is value:
        assert home is not None and value is not None
        yield f"from {home.__name__} import {value.__name__}" + f" as {name}" * (name != value.__name__)
    elif inspect.isfunction(value) or inspect.isclass(value):
        try:
            source = textwrap.dedent(inspect.getsource(value)).strip()
        except (OSError, TypeError):
            return
        for function in (
            [value] if inspect.isfunction(value) else filter(inspect.isfunction, vars(value).values())
        ):
            known = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
            for used in dict.fromkeys(re.findall(r"(?<![\w.])\w+", source)):
                is_free = (
                    used in _names(function.__code__)
                    or inspect.isclass(value)
                    and used in source.partition(":")[0]
                )
                if is_free and used in known and used != value.__name__:
                    yield from _definitions(used, known[used], seen)
        if value.__name__ == "<lambda>":
            yield from (f"{name} = {text}" for text in _lambdas(source))
        else:
            yield source
            yield from [f"{name} = {value.__name__}"] * (name != value.__name__)


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def _lambdas(source: str) -> Iterator[str]:
    """The text of a lambda, out of the lines that hold it."""
    start = source.find("lambda")
    for end in range(len(source), start, -1):
        try:
            if isinstance(ast.parse(source[start:end], mode="eval").body, ast.Lambda):
                yield source[start:end]
                return
        except SyntaxError:
            continue


def _is_installed(module: ModuleType | None) -> bool:
    if module is None:
        return False
    in_standard_library = module.__name__.partition(".")[0] in sys.stdlib_module_names
    return in_standard_library or "-packages/" in (getattr(module, "__file__", None) or "")
