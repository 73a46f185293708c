"""The inputs of an .onnx file: the user's, checked, or made up and varied enough to reach a fault."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx

from firstbad.errors import MADE_UP_BYTES, SetupError
from firstbad.judge.leaves import as_numpy, leaves
from firstbad.judge.outcomes import raise_if_of_the_machine
from firstbad.subjects.onnx.net import Net, Port, every_node
from firstbad.subjects.onnx.spelling import shapes_read_by
from firstbad.subjects.onnx.unoptimised import Feed, Unoptimised

# The operations whose result holds the values of their first input.
KEEP_VALUES = {
    "Cast",
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Slice",
    "Expand",
}
KEEP_VALUES |= {"Concat", "Tile", "Split", "Gather"}
WORDS = ["Red", "green", "BLUE", "two words", "42"]
SEQUENCE_LENGTH = 3


@dataclass(frozen=True)
class Sizes:
    """For the dimensions that the file leaves open."""

    batch: int
    other: int
    step: int = 0  # between dimensions of different names


@dataclass(frozen=True)
class Values:
    most_integer: int  # where the graph does not tell
    floats: tuple[float, float] | None = None  # their range, if they are not normal


# A file rarely says what it takes. So each list goes from what shows most to what most models accept.
FIRST_SIZES = [
    Sizes(3, 8, 2),
    Sizes(3, 8),
    Sizes(2, 64),
    Sizes(1, 8),
    Sizes(1, 64),
    Sizes(1, 224),
    Sizes(1, 1),
]
INTEGERS = (99, 7, 1)
FLOAT_RANGES = (None, (0.1, 0.9), (1.1, 4.0))
WIDER = 4.0


def made_up(net: Net, reference: Net, their_names: Mapping[str, str]) -> list[Feed]:
    """Two calls on which the reference gives numbers. The second has other sizes, and wider values."""
    maker = _Maker(net)
    tamest = maker.feed(Sizes(1, 8), Values(1))
    try:
        session = Unoptimised(reference)
    except Exception as error:
        raise_if_of_the_machine(error)
        return [tamest]  # the check of the reference will say why

    def finite_share(feed: Feed) -> float | None:
        try:
            outputs = session.run({their_names[name]: value for name, value in feed.items()})
        except Exception as error:
            raise_if_of_the_machine(error)
            return None
        floats = [np.asarray(x) for x in leaves(outputs).values() if np.asarray(x).dtype.kind == "f"]
        return min((float(np.isfinite(x).mean()) for x in floats if x.size), default=1.0)

    for sizes, most in maker.attempts():
        shares: dict[Values, float] = {}
        for values in (Values(most, floats) for floats in FLOAT_RANGES):
            if (share := finite_share(maker.feed(sizes, values))) is not None:
                shares[values] = share
            if share in (None, 1):
                break
        if shares:
            values = max(shares, key=shares.__getitem__)
            others = (Sizes(max(sizes.batch - 1, 1), sizes.other * 2, sizes.step), sizes)
            seconds = (maker.feed(each, values, is_second=True) for each in others if maker.fits(each))
            second = next((x for x in seconds if (finite_share(x) or 0) >= shares[values] > 0), None)
            return [maker.feed(sizes, values), *([second] if second else [])]
    return [tamest]


class _Maker:
    def __init__(self, net: Net) -> None:
        self.ports = net.inputs
        for name, port in self.ports.items():
            if not port.dtype or (port.dims is None and not port.is_sequence):
                raise SetupError(f"The file does not give the shape of {name!r}. Pass --inputs.")
        MADE_UP_BYTES.check(self._bytes(Sizes(1, 8)), "One call with made-up inputs")
        protos = list(every_node(net.protos))
        self.rows = {name: _rows_picked_by(name, protos, net) for name in self.ports}
        self.counts = shapes_read_by(net).union(*(x.input for x in protos if x.op_type in ("Range", "Loop")))
        self.training = {name for x in protos if x.op_type == "Dropout" for name in x.input[2:]}

    def attempts(self) -> Iterator[tuple[Sizes, int]]:
        """Those that differ from each other."""
        kinds = {name: onnx.helper.tensor_dtype_to_np_dtype(x.dtype).kind for name, x in self.ports.items()}
        guesses = any(kind in "iu" and not self.rows[name] for name, kind in kinds.items())
        distinct = {repr(self._shapes(each)): each for each in reversed(FIRST_SIZES) if self.fits(each)}
        for sizes in sorted(distinct.values(), key=FIRST_SIZES.index):
            yield from ((sizes, most) for most in (INTEGERS if guesses else INTEGERS[:1]))

    def fits(self, sizes: Sizes) -> bool:
        return self._bytes(sizes) <= MADE_UP_BYTES.most

    def _bytes(self, sizes: Sizes) -> int:
        widths = (onnx.helper.tensor_dtype_to_np_dtype(port.dtype).itemsize for port in self.ports.values())
        return sum(
            math.prod(x) * width for x, width in zip(self._shapes(sizes).values(), widths, strict=True)
        )

    def _shapes(self, sizes: Sizes) -> dict[str, list[int]]:
        named: dict[str, int] = {}
        others = count(sizes.other, sizes.step)

        def size(dim: int | str | None, axis: int, rank: int) -> int:
            if isinstance(dim, int) and dim >= 0:
                return dim
            is_batch = axis == 0 and rank > 1
            if not isinstance(dim, str):
                return sizes.batch if is_batch else sizes.other
            if dim not in named:
                named[dim] = sizes.batch if is_batch else next(others)
            return named[dim]

        dims = {name: [None] if port.dims is None else port.dims for name, port in self.ports.items()}
        return {name: [size(x, at, len(each)) for at, x in enumerate(each)] for name, each in dims.items()}

    def feed(self, sizes: Sizes, values: Values, is_second: bool = False) -> Feed:
        generator = np.random.default_rng(int(is_second))
        feed: dict[str, Any] = {}
        for name, shape in self._shapes(sizes).items():
            port = self.ports[name]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(port.dtype)
            parts = [
                np.asarray(self._draw(name, shape, dtype, values, is_second, generator)).astype(dtype)
                for _ in range(SEQUENCE_LENGTH if port.is_sequence else 1)
            ]
            feed[name] = parts if port.is_sequence else parts[0]
        return feed

    def _draw(
        self, name: str, shape: list[int], dtype: np.dtype, values: Values, is_second: bool, generator: Any
    ) -> Any:
        if dtype.kind == "O":
            return generator.choice(WORDS, shape)
        if "mask" in name.lower() and shape and all(shape):
            return _padding_mask(shape, generator)
        if dtype.kind == "b":  # a lone flag is tried both ways
            is_flag = set(shape) <= {1}
            return (
                np.full(shape, is_second and name not in self.training)
                if is_flag
                else generator.random(shape) < 0.5
            )
        if dtype.kind in "iu":
            least, most = self._range(name, dtype, values.most_integer)
            drawn = np.asarray(generator.integers(least, most, shape, endpoint=True))
            drawn.flat[:1] = most if is_second or drawn.size > 1 else least  # the ends are where faults hide
            drawn.flat[1:2] = least
            return drawn
        if values.floats:
            return generator.uniform(*values.floats, shape)
        return generator.standard_normal(shape, np.float32) * (WIDER if is_second else 1)

    def _range(self, name: str, dtype: np.dtype, most: int) -> tuple[int, int]:
        limits = np.iinfo(dtype)
        if rows := self.rows[name]:
            return 0, min(rows - 1, limits.max)
        if name in self.counts:
            return 1, min(most, 4)
        return (limits.min, limits.max) if limits.bits == 8 and most == INTEGERS[0] else (0, most)


def _padding_mask(shape: list[int], generator: np.random.Generator) -> np.ndarray:
    """Each row starts with ones, and all but one end in zeros. A lone row ends in zeros too."""
    lengths = np.asarray(generator.integers(1, max(shape[-1], 2), (*shape[:-1], 1)))
    if lengths.size > 1:
        lengths.flat[0] = shape[-1]
    return np.arange(shape[-1]) < lengths


def _rows_picked_by(name: str, protos: Sequence[onnx.NodeProto], net: Net) -> int:
    """The length of the shortest table that an input looks up in, or 0."""
    holders, tables, rows = {name}, {key: weight.shape for key, weight in net.weights.items()}, []
    for proto in protos:
        if proto.op_type in ("Cast", "DequantizeLinear", "Identity") and proto.input[0] in tables:
            tables[proto.output[0]] = tables[proto.input[0]]
        elif proto.op_type == "Gather" and proto.input[1] in holders and tables.get(proto.input[0]):
            axis = next((each.i for each in proto.attribute if each.name == "axis"), 0)
            rows.append(tables[proto.input[0]][axis])
        elif proto.op_type in KEEP_VALUES and proto.input[0] in holders:
            holders.update(proto.output)
    return min(rows, default=0)


def fitted(given: Feed | tuple[Any, ...], ports: Mapping[str, Port]) -> Feed:
    if isinstance(given, tuple) and len(given) != len(ports):
        raise SetupError(
            f"The model takes {list(ports)}, but the inputs are {len(given)} arrays with no names."
        )
    named = dict(zip(ports, given, strict=True)) if isinstance(given, tuple) else given
    if named.keys() != ports.keys():
        raise SetupError(
            f"The model takes {list(ports)}, but the inputs are {list(named)}. Save them by its names."
        )
    feed: dict[str, Any] = {}
    for name, port in ports.items():
        if not port.is_sequence:
            feed[name] = _fitted_array(name, named[name], port)
        elif np.iterable(named[name]):  # a file holds a sequence as one array, with a row for each part
            feed[name] = [_fitted_array(name, each, port) for each in named[name]]
        else:
            raise SetupError(f"Input {name!r} is a sequence. Give a list of arrays.")
    return feed


def _fitted_array(name: str, given: Any, port: Port) -> np.ndarray:
    value, dtype = as_numpy(given), onnx.helper.tensor_dtype_to_np_dtype(port.dtype)
    if value.dtype.kind in "SU" and dtype.kind == "O":
        value = (np.char.decode(value, "utf-8", "replace") if value.dtype.kind == "S" else value).astype(
            object
        )
    if value.dtype != dtype:
        takes = "strings" if dtype.kind == "O" else dtype
        raise SetupError(f"Input {name!r} is {value.dtype}, but the model takes {takes}. Convert it.")
    dims = value.shape if port.dims is None else port.dims
    if len(dims) != value.ndim or any(
        isinstance(a, int) and 0 <= a != b for a, b in zip(dims, value.shape, strict=True)
    ):
        raise SetupError(f"Input {name!r} has shape {list(value.shape)}, but the model takes {list(dims)}.")
    return value


def in_words(feeds: Sequence[Feed], with_ranges: bool) -> str:
    """Such as `x float32[3, 8]; ids int64[3] from 0 to 99`, for each call."""

    def describe(name: str, value: Any) -> str:
        if isinstance(value, list):
            return f"{name} a sequence of {len(value)}"
        words = f"{name} {'string' if value.dtype == object else value.dtype}{list(value.shape)}"
        if with_ranges and value.size and value.dtype.kind in "iuf":
            spec = ".2g" if value.dtype.kind == "f" else "d"
            words += f" from {value.min():{spec}} to {value.max():{spec}}"
        return words

    def shortened(parts: list[str], joint: str, most: int) -> str:
        return joint.join(parts[:most]) + (f" and {len(parts) - most} more" if len(parts) > most else "")

    calls = [shortened([describe(*each) for each in feed.items()], ", ", 6) or "no input" for feed in feeds]
    return shortened(list(dict.fromkeys(calls)), "; then ", 3)
