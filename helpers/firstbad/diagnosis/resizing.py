"""One more call, at another size. A build that fixes a dynamic dimension is right until it changes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from firstbad.checks.index_bounds import check_index_bounds
from firstbad.torch_compat import dynamic_dims, is_in_marked_range
from firstbad.torch_graphs.model import Resized, TorchModel
from firstbad.torch_graphs.problem import Call

# Larger first: a tracer rightly refuses a size at which some later dimension would be 1.
SIZES: list[Callable[[int], int]] = [
    lambda size: size + 1,
    lambda size: size + 2,
    lambda size: size * 2,
    lambda size: size - 1,
    lambda size: size // 2,
]


def add_another_size(model: TorchModel) -> None:
    """For the dynamic dimensions that have one size in all of the user's calls."""
    call = model.example()
    untried = {name: dims for name in call.tensors() if (dims := _untried(name, call, model.calls))}
    if not untried:
        return
    words = ", ".join(f"{name}.shape[{dim}]" for name, dims in untried.items() for dim in dims)
    model.resized = Resized(words, None)
    for resize in SIZES:
        with suppress(Exception):  # the model does not take that size
            calls = [*model.calls, _resized(call, untried, resize)]
            # With a check on each index, since one that is out of range would spoil a GPU's process.
            if check_index_bounds(model.model, calls).outcome == "clean":
                model.calls, model.resized = calls, Resized(words, len(calls) - 1)
                return


def _untried(name: str, call: Call, calls: Sequence[Call]) -> list[int]:
    versions = [tensors[name] for each in calls if name in (tensors := each.tensors())]
    return [
        dim
        for dim in dynamic_dims(call.tensors()[name])
        if len({x.shape[dim : dim + 1] for x in versions}) == 1
    ]


def _resized(call: Call, dims: dict[str, list[int]], resize: Callable[[int], int]) -> Call:
    copies = {}
    for name, tensor in call.tensors().items():
        new = tensor.detach()
        for dim in dims.get(name, ()):
            size = resize(tensor.shape[dim])
            if size < 2 or not is_in_marked_range(tensor, dim, size):
                raise ValueError(f"{name} cannot have that size")
            new = _stretched(new, dim, size)
        if name in dims:
            vars(new).update(copy.deepcopy(vars(tensor)))  # its marks
            copies[id(tensor)] = new
    return copy.deepcopy(call, copies)


def _stretched(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """New rows repeat the old ones. Those of floats are blends, since equal rows would make ties."""
    places, old = torch.arange(size, device=tensor.device), tensor.shape[dim]
    rows = tensor.index_select(dim, places % old)
    if not tensor.is_floating_point():
        return rows
    return rows * 0.75 + tensor.index_select(dim, (places + places // old) % old) * 0.25
