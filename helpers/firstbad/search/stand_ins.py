"""Which of the user's values and code a repro may hold, and what stands in for the rest."""

import ast
import inspect
import math
import os
import re
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from firstbad.report.privacy import SECRET_NAME

# Which numbers and words may be written into a repro: literals of the user's source, and structure. Anything
# else may be a weight, an input or a secret, and gets a stand-in.

LONGEST_LIST = 8  # a longer one is data, whatever is in it
LARGEST_WIDTH = 2**14
BFLOAT16_MAX = 2.0**127 * (2 - 2.0**-7)
LIMITS = [BFLOAT16_MAX, *(float(np.finfo(each).max) for each in (np.float16, np.float32, np.float64))]
FACTORS = (1, math.pi, math.e, math.log(2), math.log(10))
SETTINGS = re.compile(
    r"inductor|(aot_)?eager\w*|cudagraphs|default|reduce-overhead|max-autotune[a-z-]*|call_(function|method|module)"
    r"|aten|prims|torch|Tensor|Scalar|\w+ExecutionProvider|sdpa|static|dynamic|zeros|none|[0-9]"
)


def is_plain(value: Any, sizes: Collection[int] = (), dtype: Any = np.float32) -> bool:
    """Is it a size, an axis, a round number or a name from torch? `dtype` is what a float was held in."""
    match value:
        case np.generic():
            return is_plain(value.item(), sizes, value.dtype)
        case int():
            size = abs(value)
            near_a_size = any(each in sizes or each.bit_count() == 1 for each in (size - 1, size, size + 1))
            return near_a_size or size == rounded(size)
        case float():
            return not math.isfinite(value) or _is_round(abs(value), dtype)
        case complex():
            return is_plain(value.real) and is_plain(value.imag)
        case str():
            return all(map(_is_known_word, re.split(r"[.:]+", value)))
    return not isinstance(value, bytes)


def _is_round(size: float, dtype: Any) -> bool:
    """Two digits, or what code makes of them: 1 / sqrt(96), sqrt(2 / pi), 1.001 or the limit of a dtype."""
    if not 1e-30 < size < 1e30:
        return size < 1 or any(size in (limit, limit / 2) for limit in LIMITS) or size == rounded(size)
    guesses = [rounded(size), 1 + rounded(size - 1, 1), *LIMITS]
    is_narrow = np.dtype(dtype).itemsize < 4  # it has so few digits that one of many guesses would fit
    for power in (2, -2) if is_narrow else (1, -1, 2, -2):
        whole = round(size**power)
        if 0 < whole <= (128 if is_narrow else LARGEST_WIDTH if power != 1 else 0):
            guesses.append(whole ** (1 / power))
        if not is_narrow:
            guesses += [(rounded(size**power / each) * each) ** (1 / power) for each in FACTORS]
    with np.errstate(over="ignore"):
        if is_narrow:
            return bool((np.array(guesses).astype(dtype).astype(float) == size).any())
    return any(math.isclose(size, guess, rel_tol=2e-7) for guess in guesses)


def _is_known_word(word: str) -> bool:
    libraries = frozenset(sys.modules.keys() & {"torch", "onnx"})
    return not word or bool(SETTINGS.fullmatch(word)) or word in _names_in(libraries)


@cache
def _names_in(libraries: frozenset[str]) -> set[str]:
    names: set[str] = set()
    if "torch" in libraries:
        torch = sys.modules["torch"]
        names.update(*map(dir, (torch, torch.nn, torch.nn.functional, torch.Tensor)))
        ops = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
        names.update(part for name in ops for part in re.split(r"[.:]+", name))
    if "onnx" in libraries:
        names.update(schema.name for schema in sys.modules["onnx"].defs.get_all_schemas())
    return names


def rounded(number: float, digits: int = 2) -> Any:
    """An integer is rounded towards zero, so that an index stays in range."""
    if isinstance(number, float):
        return float(f"{number:.{digits}g}")
    unit = 10 ** max(len(str(abs(number))) - digits, 0)
    return abs(number) // unit * unit * (-1 if number < 0 else 1)


def stand_in(value: Any) -> Any:
    """A value of the same type and of about the same size."""
    match value:
        case np.generic():
            return stand_in(value.item())
        case int() | float():
            return rounded(value)
        case complex():
            return complex(rounded(value.real), rounded(value.imag))
    return b"text" if isinstance(value, bytes) else "text"


@cache
def literals_in(code: CodeType) -> frozenset[Any]:
    """The numbers and strings that are written in a function's source."""

    def walk(constants: Any) -> Iterator[Any]:
        for each in constants:
            if isinstance(each, tuple | frozenset):
                yield from walk(each)
            elif isinstance(each, slice):
                yield from (each.start, each.stop, each.step)
            else:
                yield from literals_in(each) if isinstance(each, CodeType) else [each]

    return frozenset(walk(code.co_consts))


# Describe a tensor without giving it away: its range rounded outwards, or the plain pattern that it is.

PUBLIC_FILL = 9e3  # at least this far below zero, a constant is a mask's fill rather than a weight


@dataclass(frozen=True)
class Sketch:
    kind: str  # full, tril, triu, count, mask, distinct, integers, normal, uniform, words
    numbers: tuple[Any, ...] = ()


def sketch(array: np.ndarray, attempt: int) -> Sketch:
    """Later attempts vary what is uncertain: how dense a mask is, and how values are spread."""
    if array.dtype.kind in "OSU":
        return Sketch("words")
    if array.size == 0:
        return Sketch("full", (0,))
    if np.iscomplexobj(array):
        array = array.real
    low, high = array.min().item(), array.max().item()
    if _is_fill(low) and _is_fill(high) and ((array == low) | (array == high)).all():
        chosen = array == high
        low, high = (each if is_plain(each) else rounded(each) for each in (low, high))
        if chosen.all():
            return Sketch("full", (low,))
        for kind, diagonal in _triangles(chosen):
            return Sketch(kind, (diagonal, high, low))
        share = (round(float(chosen.mean()), 1), 0.5, 0.1, 0.9)[attempt % 4]
        return Sketch("mask", (min(max(share, 0.1), 0.9), high, low))
    if array.ndim and array.shape[-1] > 2 and (array == np.arange(array.shape[-1])).all():
        return Sketch("count")
    if array.dtype.kind in "iu":
        return _integers(array, low, high)
    finite = array[np.isfinite(array) & (abs(array) < 1e30)].astype(float)
    if not finite.size:
        return Sketch("uniform", (-1.0, 1.0))
    low, high = _outwards(finite.min(), math.floor), _outwards(finite.max(), math.ceil)
    if low == high:
        low, high = low - abs(low) / 10, high + abs(high) / 10
    heavy_tails = low < 0 < high and finite.size > 16 and high - low > 5 * finite.std()
    if heavy_tails and attempt % 2 == 0:
        return Sketch("normal", (float(f"{finite.std():.1g}"), low, high))
    return Sketch("uniform", (low, high))


def number_source(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def numpy_source(array: np.ndarray, attempt: int) -> str:
    """An expression that draws such an array from `rng`."""
    shape, dtype, found = array.shape, f'"{array.dtype.name}"', sketch(array, attempt)
    numbers = [number_source(each) for each in found.numbers]
    match found.kind:
        case "words":
            return f'np.array([f"Word{{at}}" for at in range({array.size})], object).reshape({shape})'
        case "full":
            return f"np.full({shape}, {numbers[0]}, {dtype})"
        case "tril" | "triu":
            code = f"np.where(np.{found.kind}(np.ones({shape}), {numbers[0]}), {numbers[1]}, {numbers[2]})"
        case "mask":
            code = f"np.where(rng.random({shape}) < {numbers[0]}, {numbers[1]}, {numbers[2]})"
        case "count":
            code = f"np.broadcast_to(np.arange({shape[-1]}), {shape})"
        case "distinct":
            count = found.numbers[1] - found.numbers[0] + 1
            code = f"{numbers[0]} + rng.choice({count}, {shape}, replace=False)"
        case "integers":
            code = f"rng.integers({numbers[0]}, {numbers[1]}, {shape}, {dtype}, endpoint=True)"
        case "normal":
            code = f"rng.normal(0, {numbers[0]}, {shape}).clip({numbers[1]}, {numbers[2]})"
        case _:
            code = f"rng.uniform({numbers[0]}, {numbers[1]}, {shape})"
    return f"np.array({code}, {dtype})"


def _integers(array: np.ndarray, least: int, most: int) -> Sketch:
    """They are often indices, so the range must not grow away from zero, nor repeats appear."""
    digits = 2 if array.size > LONGEST_LIST else 1
    low, high = rounded(least, digits), rounded(most, digits)
    if array.size <= 2 or high - low >= 1 << 20 or len(np.unique(array)) < array.size:
        return Sketch("integers", (low, high))
    low = min(low, high - array.size + 1)
    if low < 0 <= least:  # such as a permutation, whose range is its size
        low, high = 0, array.size - 1
    return Sketch("distinct", (low, high))


def _is_fill(number: float) -> bool:
    return number in (0, 1, -1) or (isinstance(number, float) and number <= -PUBLIC_FILL)


def _outwards(number: float, direction: Any) -> float:
    if number == 0:
        return 0.0
    unit = 10.0 ** math.floor(math.log10(abs(number)))
    return float(f"{direction(number / unit) * unit:.2g}")


def _triangles(chosen: np.ndarray) -> list[tuple[str, int]]:
    if chosen.ndim < 2 or min(chosen.shape[-2:]) < 2:
        return []
    ones, shift = np.ones(chosen.shape[-2:], dtype=bool), chosen.shape[-1] - chosen.shape[-2]
    return [
        (kind, diagonal)
        for kind in ("tril", "triu")
        for diagonal in (0, -1, 1, shift)
        if (chosen == getattr(np, kind)(ones, diagonal)).all()
    ]


# A function's source with what it uses, for a script that must stand alone.


@dataclass(frozen=True)
class Withheld:
    """A global of the user's, for which a script has a stand-in."""

    name: str
    shown: Any
    value: Any


class Import(str):
    """A statement that belongs at the top of a script."""


Definition = str | Withheld


def definitions_of(name: str, value: Any, seen: set[str]) -> Iterator[Definition]:
    if name in seen:
        return
    seen.add(name)
    home = inspect.getmodule(value)
    if isinstance(value, ModuleType):
        yield Import(f"import {value.__name__}{_alias(name, value)}")
    elif _is_data(value):
        yield from _data(name, value)
    elif _is_installed(home) and getattr(home, getattr(value, "__name__", ""), None) is value:
        assert home is not None and value is not None
        yield Import(f"from {home.__name__} import {value.__name__}{_alias(name, value)}")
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


def _data(name: str, value: Any) -> Iterator[Definition]:
    """A global or a variable of a closure may hold anything, so only a plain one is written as it is."""
    variables = [key for key, text in os.environ.items() if text == value]
    shown = _without_data(value)
    if shown == value or repr(value) == "nan":
        yield f"{name} = {number_source(value) if type(value) is float else repr(value)}"
    elif variables:
        yield Import("import os")
        yield f"{name} = os.environ.get({min(variables)!r}, '')"
    elif isinstance(value, str) and os.path.isabs(value):  # noqa: PTH117  it may not be a path at all
        yield Import("import tempfile")
        yield f"{name} = tempfile.mkdtemp()  # in place of a path"
    else:
        yield Withheld(name, shown, value)


def _without_data(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_without_data, list(value.items())[:LONGEST_LIST]))
    if isinstance(value, list | tuple):
        return type(value)(map(_without_data, value[:LONGEST_LIST]))
    return value if is_plain(value) else stand_in(value)


def withheld_in(definitions: Iterable[Definition]) -> dict[str, Any]:
    return {each.name: each.value for each in definitions if isinstance(each, Withheld)}


def sendable(withheld: Mapping[str, Any]) -> dict[str, Any]:
    """A token does not belong even in the file of values."""
    return {name: value for name, value in withheld.items() if not SECRET_NAME.search(name)}


def written(definitions: Iterable[Definition], loads: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The imports among them, and the rest. `loads` has the code that reads a global's real value."""
    imports: list[str] = []
    rest = []
    for each in definitions:
        if isinstance(each, Withheld):
            rest.append(f"{each.name} = {loads.get(each.name) or f'{each.shown!r}  # a stand-in'}")
        else:
            (imports if isinstance(each, Import) else rest).append(each)
    return list(dict.fromkeys(imports)), list(dict.fromkeys(rest))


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
