"""Operations whose result jumps when an input moves by a rounding error: argmax, thresholds, casts to int."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firstbad.torch_compat import named_arguments

aten = torch.ops.aten
STEPS = {
    aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.sgn, aten.frac, aten.remainder, aten.fmod,
    aten.floor_divide, aten.floor_, aten.ceil_, aten.round_, aten.trunc_, aten.sign_, aten.heaviside,
}  # fmt: skip
ORDERS = {aten.lt, aten.le, aten.gt, aten.ge}
THRESHOLDS = {*ORDERS, aten.bucketize, aten.searchsorted, aten.argmax, aten.argmin}
RANKINGS = {aten.max.dim, aten.min.dim, aten.topk.default, aten.sort.default, aten.sort.stable}
REACH = 3.0  # times eager's own rounding error


def is_decision(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].numel()):
        return False
    to_integer = op is aten._to_copy.default and not kwargs.get("dtype", args[0].dtype).is_floating_point
    return (
        to_integer
        or op in RANKINGS
        or op.overloadpacket in STEPS | THRESHOLDS
        or bool(kwargs.get("rounding_mode"))
    )


@dataclass(frozen=True)
class Nudge:
    seed: int
    sign: int  # each seed is run both ways, so that every tie of two is seen to fall both ways

    def decide(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exact: Callable[[Any], Any]
    ) -> Any:
        x = args[0]
        moved = self._move(x, exact(x))
        if op in RANKINGS:
            return self._rank(op, x, moved, args[1:], kwargs)
        # A constant must be compared as eager's dtype holds it.
        rest = [
            arg.double() if isinstance(arg, torch.Tensor) and arg.is_floating_point() else arg
            for arg in args[1:]
        ]
        plain, unmoved = op(*args, **kwargs), op(x.double(), *rest, **kwargs)
        result = op(moved, *rest, **kwargs)
        stays = result == unmoved
        if op.overloadpacket in ORDERS and isinstance(args[1], torch.Tensor):
            stays |= exact(x) == exact(args[1])  # as in x > x.max(): both sides would move together
        return torch.where(stays, plain, result.to(plain.dtype))

    def _move(self, x: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        error = (x.double() - exact).abs().nan_to_num(0, 0, 0)
        typical = error[error > 0].median().nan_to_num(0) if error.any() else 0
        # A function of the value, so that exact values stay exact and exact ties stay ties.
        direction = torch.sin(torch.frexp(exact.nan_to_num(0, 0, 0)).mantissa * (1e9 + 7919e3 * self.seed))
        direction = direction.sign() * (0.5 + direction.abs() / 2)
        return x.double() + self.sign * REACH * direction * error.clamp(min=typical) * (error > 0)

    def _rank(self, op: Any, x: torch.Tensor, moved: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if op is aten.topk.default or op.overloadpacket is aten.sort and not kwargs.get("stable"):
            # These promise no order among equal values.
            shuffle = torch.rand(
                x.shape, generator=torch.Generator().manual_seed(self.seed), dtype=torch.float64
            )
            moved = moved + self.sign * shuffle.to(x.device) * (
                moved.abs().nan_to_num(0, 0, 0) * 1e-12 + 1e-300
            )
        values, indices = op(moved, *args, **kwargs)
        dim = named_arguments(op, (x, *args), kwargs).get("dim", -1)
        picks = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        return x.gather(dim, picks).view(values.shape), indices
