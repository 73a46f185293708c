"""The first index that is out of range, caught before its operation runs.

A GPU checks indices inside the kernel and reports late, so its traceback names whichever line came next.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from firstbad.checks.result import Check, culprit_at
from firstbad.checks.running import Here, Visiting, visit_operations
from firstbad.records import Culprit
from firstbad.torch_compat import named_arguments
from firstbad.torch_graphs.places import locating

ALONG_A_DIMENSION = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|fill|reduce)")
BY_A_LIST = re.compile(r"(unsafe_)?index(_put(_impl)?)?")
Bound = tuple[torch.Tensor, int, bool, str]  # indices, the size, may they be negative, and what they index


class IndexOutOfRange(IndexError):
    def __init__(self, culprit: Culprit) -> None:
        at = f", at {culprit.source}" if culprit.source else ""
        super().__init__(f"{culprit.detail}, in {culprit.ops[0]} of {culprit.module or 'the model'}{at}")
        self.culprit = culprit


def check_index_bounds(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Check:
    """Run the model in eager, up to its first index that is out of range."""
    try:
        visit_operations(run_in_bounds, model, args, kwargs)
    except IndexOutOfRange as error:
        return Check("crash", f"The {error}.", [error.culprit])
    return Check("clean", "Every index is in range.", [])


@contextmanager
def index_bounds(model: torch.nn.Module | None = None) -> Iterator[None]:
    """Around your own eager code: raise IndexOutOfRange on the spot. With `model`, it names the module."""
    with locating(model) as here, Visiting(run_in_bounds, here):
        yield


def run_in_bounds(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], here: Here) -> Any:
    for indices, size, wraps, what in _bounds(op, named_arguments(op, args, kwargs)):
        if indices.is_meta or indices.is_floating_point():
            continue
        outside = (indices.long() >= size) | (indices.long() < (-size if wraps else 0))
        if outside.any():
            detail = f"index {indices[outside][0].item()} is out of range for {what}, which has size {size}"
            raise IndexOutOfRange(culprit_at(here(), [str(op.overloadpacket)], detail, "crash"))
    return op(*args, **kwargs)


def _bounds(op: Any, given: dict[str, Any]) -> Iterator[Bound]:
    name = op.overloadpacket.__name__.strip("_") if op.namespace == "aten" else ""
    if ALONG_A_DIMENSION.fullmatch(name):
        sizes, dim = given["self"].shape or (1,), given["dim"]
        if -len(sizes) <= dim < len(sizes):
            yield given["index"], sizes[dim], name == "index_fill", f"dimension {dim}"
    elif BY_A_LIST.fullmatch(name):
        dim = 0
        for indices in given["indices"]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and dim < given["self"].ndim:
                yield indices, given["self"].shape[dim], True, f"dimension {dim}"
            dim += indices.ndim if is_mask else 1
    elif re.fullmatch("embedding(_bag(_forward_only)?)?", name):
        yield given["indices"], len(given["weight"]), False, "the embedding table"
    elif name in ("take", "put"):
        yield given["index"], given["self"].numel(), True, "the flattened tensor"
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        targets, scores = given["target"], given["self"]
        yield targets[targets != given["ignore_index"]], scores.shape[scores.ndim > 1], False, "the classes"
