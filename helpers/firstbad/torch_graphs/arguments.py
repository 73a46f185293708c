"""The plain Python arguments of recorded calls that a repro must not hold.

They reach a call through `.item()`, `.tolist()`, an attribute or an input, and so may be the user's data.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firstbad.locate.shareable import LONGEST_LIST, is_plain, stand_in
from firstbad.locate.stand_ins import numpy_source
from firstbad.torch_graphs.tape import Step, Tape, nested_leaves, nested_map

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
