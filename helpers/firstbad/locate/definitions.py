"""A function's source with what it uses, for a script that must stand alone."""

import ast
import inspect
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import CodeType, ModuleType
from typing import Any

from firstbad.locate.shareable import LONGEST_LIST, is_plain, stand_in
from firstbad.locate.stand_ins import number_source
from firstbad.report.privacy import SECRET_NAME

STAND_IN = "  # a stand-in"
# A recipe is only text, so what was left out of it is noted here.
_WITHHELD: ContextVar[dict[str, Any] | None] = ContextVar("withheld", default=None)


def definitions_of(name: str, value: Any, seen: set[str]) -> Iterator[str]:
    if name in seen:
        return
    seen.add(name)
    home = inspect.getmodule(value)
    if isinstance(value, ModuleType):
        yield f"import {value.__name__}{_alias(name, value)}"
    elif _is_data(value):
        yield from _data(name, value)
    elif _is_installed(home) and getattr(home, getattr(value, "__name__", ""), None) is value:
        assert home is not None and value is not None
        yield f"from {home.__name__} import {value.__name__}{_alias(name, value)}"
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
            if name != value.__name__:
                yield f"{name} = {value.__name__}"


def _alias(name: str, value: Any) -> str:
    return "" if name == value.__name__ else f" as {name}"


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, [*value, *value.values()] if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def _data(name: str, value: Any) -> Iterator[str]:
    """A global or a variable of a closure may hold anything, so only a plain one is written as it is."""
    variables = [key for key, text in os.environ.items() if text == value]
    shown = _without_data(value)
    if shown == value or repr(value) == "nan":
        yield f"{name} = {number_source(value) if type(value) is float else repr(value)}"
    elif variables:
        yield "import os"
        yield f"{name} = os.environ.get({min(variables)!r}, '')"
    elif isinstance(value, str) and os.path.isabs(value):  # noqa: PTH117  it may not be a path at all
        yield "import tempfile"
        yield f"{name} = tempfile.mkdtemp()  # in place of a path"
    else:
        if (withheld := _WITHHELD.get()) is not None:
            withheld[name] = value
        yield f"{name} = {shown!r}{STAND_IN}"


def _without_data(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_without_data, list(value.items())[:LONGEST_LIST]))
    if isinstance(value, list | tuple):
        return type(value)(map(_without_data, value[:LONGEST_LIST]))
    return value if is_plain(value) else stand_in(value)


def withheld_by[T](write: Callable[[], T]) -> tuple[T, dict[str, Any]]:
    """What `write` returns, and the real value of each global that it gave a stand-in."""
    withheld: dict[str, Any] = {}
    before = _WITHHELD.set(withheld)
    try:
        return write(), withheld
    finally:
        _WITHHELD.reset(before)


def sendable(withheld: Mapping[str, Any]) -> dict[str, Any]:
    """A token does not belong even in the file of values."""
    return {name: value for name, value in withheld.items() if not SECRET_NAME.search(name)}


def with_real_globals(source: str, loads: Mapping[str, str]) -> str:
    """`loads` has the expression that reads each one from the file of values."""
    return re.sub(
        rf"^(\w+) = .*{STAND_IN}$",
        lambda line: f"{line[1]} = {loads[line[1]]}" if line[1] in loads else line[0],
        source,
        flags=re.MULTILINE,
    )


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
