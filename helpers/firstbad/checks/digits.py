"""Where a model loses its digits in eager: the operation after which rounding is as large as the result."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.locate.parts import NO_DIGITS
from firstbad.locate.sources import shorten
from firstbad.torch_graphs.places import Place, locating
from firstbad.torch_graphs.problem import TorchProblem
from firstbad.torch_graphs.shadow import Shadow, has_shadow

MANY = 0.02  # of the elements. Fewer than this lose their digits in any sum, by coming near zero


class _Tracing(Shadow):
    def __init__(self, here: Callable[[], Place], is_void: bool) -> None:
        super().__init__()
        self._here, self._is_void = here, is_void
        self.origins = WeakIdKeyDictionary()  # storage → its share of lost elements, and who lost them

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if getattr(op, "is_view", True):
            return result
        inherited, origin = self.origin_of((args, kwargs))
        for tensor in filter(has_shadow, tree_leaves(result)):
            if (share := self._lost(tensor)) > MANY:
                is_new = share > 2 * inherited
                self.origins[tensor.untyped_storage()] = share, self._in_words(op) if is_new else origin
        return result

    def origin_of(self, value: Any) -> tuple[float, str]:
        tensors = filter(has_shadow, tree_leaves(value))
        return max((self.origins.get(x.untyped_storage(), (0.0, "")) for x in tensors), default=(0.0, ""))

    def _lost(self, tensor: torch.Tensor) -> float:
        if self._is_void:
            return float((~tensor.isfinite()).float().mean().nan_to_num(1))
        exact = self.of(tensor)
        return float(((tensor - exact).abs() > NO_DIGITS * exact.abs()).float().mean().nan_to_num(0))

    def _in_words(self, op: Any) -> str:
        place = self._here()
        where = [
            f"in {place.module}" * bool(place.module),
            f"at {shorten(place.source)}" if place.source else "",
        ]
        return " ".join([str(op.overloadpacket), *filter(None, where)])


def where_digits_are_lost(problem: TorchProblem, is_void: bool = False) -> str:
    """The operation and its place, or nothing. If `is_void`, the one that first makes NaNs or nothing."""
    with locating(problem.model, sys._getframe()) as here:
        shadow = _Tracing(here, is_void)
        return max(shadow.origin_of(list(leaves.values())) for leaves in problem.run_eager(shadow))[1]
