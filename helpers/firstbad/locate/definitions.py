"""A function's source with what it uses, for a script that must stand alone."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any


def definitions_of(name: str, value: Any, seen: set[str]) -> Iterator[str]:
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
                    used in names_in(function.__code__)
                    or inspect.isclass(value)
                    and used in source.partition(":")[0]
                )
                if is_free and used in known and used != value.__name__:
                    yield from definitions_of(used, known[used], seen)
        if value.__name__ == "<lambda>":
            yield from (f"{name} = {text}" for text in _lambdas(source))
        else:
            yield source
            yield from [f"{name} = {value.__name__}"] * (name != value.__name__)


def imports_apart(pieces: Iterable[str]) -> tuple[list[str], list[str]]:
    """The imports among those definitions, and the rest."""
    pieces = list(pieces)
    imports = [each for each in pieces if each.startswith(("import ", "from "))]
    return imports, [each for each in pieces if each not in imports]


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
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
