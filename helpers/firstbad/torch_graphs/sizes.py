"""One tape for several input shapes: a number that differs between them is traced to a tensor's size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from math import prod
from typing import Any

from firstbad.torch_graphs.tape import Ref, Step, Tape, nested_leaves, nested_map


@dataclass(frozen=True)
class Size:
    """The product of some dimensions of a tensor, times `times`, divided by `over`, plus `plus`."""

    name: str
    dims: tuple[int, ...]
    times: int = 1
    over: int = 1
    plus: int = 0

    def of(self, shape: Sequence[int]) -> int:
        return prod(shape[dim] for dim in self.dims) * self.times // self.over + self.plus

    def code(self, tensor: str) -> str:
        text = " * ".join(f"{tensor}.shape[{dim}]" for dim in self.dims)
        text += f" * {self.times}" * (self.times != 1) + f" // {self.over}" * (self.over != 1)
        return f"({text}{f' + {self.plus}' if self.plus > 0 else f' - {-self.plus}' if self.plus else ''})"


def merge(tapes: Sequence[Tape]) -> list[Step] | None:
    """The first tape's steps, true of all the tapes. None if they take different paths."""
    first = tapes[0]
    if any(
        tape.layouts.keys() != first.layouts.keys() or len(tape.steps) != len(first.steps) for tape in tapes
    ):
        return None
    varying = [name for name in first.layouts if len({tape.layouts[name].shape for tape in tapes}) > 1]
    known, merged = [name for name in varying if name in first.inputs], []
    for steps in zip(*(tape.steps for tape in tapes), strict=True):
        arguments = [nested_leaves((step.args, step.kwargs)) for step in steps]
        if len({step.name for step in steps}) > 1 or len(set(map(len, arguments))) > 1:
            return None
        own = [each.name for each in arguments[0] if isinstance(each, Ref) and each.name in varying]
        common = [_common(values, [*own, *known], tapes) for values in zip(*arguments, strict=True)]
        if any(each is NotImplemented for each in common):
            return None
        args, kwargs = _filled((steps[0].args, steps[0].kwargs), iter(common))
        merged.append(replace(steps[0], args=args, kwargs=kwargs))
        known += [each.name for each in nested_leaves(steps[0].result) if each and each.name in varying]
    return merged


def _filled(structure: Any, values: Iterator[Any]) -> Any:
    return nested_map(lambda _: next(values), structure)


def _common(values: Sequence[Any], tensors: Sequence[str], tapes: Sequence[Tape]) -> Any:
    if len(set(map(repr, values))) == 1:
        return values[0]
    if any(type(value) is not int for value in values):
        return NotImplemented
    fitting = (
        size
        for size in _guesses(values, tensors, tapes)
        if all(
            size.of(tape.layouts[size.name].shape) == value for tape, value in zip(tapes, values, strict=True)
        )
    )
    return next(fitting, NotImplemented)


def _guesses(values: Sequence[int], tensors: Sequence[str], tapes: Sequence[Tape]) -> Iterator[Size]:
    """Simplest first."""
    bases = []
    for name in tensors:
        shapes = [tape.layouts[name].shape for tape in tapes]
        if len(set(map(len, shapes))) == 1:
            dims = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
            bases += [Size(name, chosen) for count in (1, 2) for chosen in combinations(dims, count)]
    yield from bases
    other = next(index for index, value in enumerate(values) if value != values[0])
    for base in bases:
        size, other_size = (base.of(tapes[index].layouts[base.name].shape) for index in (0, other))
        if size != other_size:
            slope = (values[other] - values[0]) // (other_size - size)
            yield replace(base, times=slope, plus=values[0] - slope * size)
        if 0 < values[0] <= size:
            yield replace(base, over=size // values[0])
