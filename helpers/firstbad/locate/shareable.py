"""Which numbers and words may be written into a repro: literals of the user's source, and structure.

Anything else may be a weight, an input or a secret, and gets a stand-in.
"""

import math
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from types import CodeType
from typing import Any

import numpy as np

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
