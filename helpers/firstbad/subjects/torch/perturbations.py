"""Rounding errors made on purpose: close calls tipped the other way, and values shaken in the shadow."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.judge.compare import LIMIT
from firstbad.judge.leaves import dtype_name
from firstbad.judge.parts import OF_A_WHOLE, SHAKE, SLACK
from firstbad.torch_compat import named_arguments

aten = torch.ops.aten
STEPS = {
    aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.sgn, aten.frac, aten.remainder, aten.fmod,
    aten.floor_divide, aten.floor_, aten.ceil_, aten.round_, aten.trunc_, aten.sign_, aten.heaviside,
}  # fmt: skip
ORDERS = {aten.lt, aten.le, aten.gt, aten.ge}
THRESHOLDS = {*ORDERS, aten.bucketize, aten.searchsorted, aten.argmax, aten.argmin}
IN_ANY_ORDER = {aten.topk.default, aten.sort.default, aten.kthvalue.default, aten.median.dim}
RANKINGS = {*IN_ANY_ORDER, aten.sort.stable, aten.max.dim, aten.min.dim}
SELECTIONS = {*RANKINGS, aten.argmax.default, aten.argmin.default}
COPIES = {aten._to_copy, aten.clone}
REACHES = (3, 3, 6, 12)  # for each seed, in multiples of eager's own rounding error
NONE: tuple[Any, Any, Any] = (None, None, None)


def is_decision(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not (args and isinstance(args[0], torch.Tensor) and args[0].numel()):
        return False
    if not args[0].is_floating_point():
        return in_any_order(op, kwargs)
    to_integer = op is aten._to_copy.default and not kwargs.get("dtype", args[0].dtype).is_floating_point
    return (
        to_integer
        or op in RANKINGS
        or op.overloadpacket in STEPS | THRESHOLDS
        or bool(kwargs.get("rounding_mode"))
    )


def in_any_order(op: Any, kwargs: dict[str, Any]) -> bool:
    """Does the operation leave open which of several equal values it picks?"""
    return op in IN_ANY_ORDER or (op is aten.sort.stable and not kwargs.get("stable"))


@dataclass(frozen=True)
class Nudge:
    seed: int
    sign: int  # each seed is run both ways, so that every tie of two is seen to fall both ways

    def decide(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], exact: Callable[[Any], Any]
    ) -> Any:
        x = args[0]
        moved = self._move(x, exact(x)) if x.is_floating_point() else x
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
        return x.double() + self.sign * REACHES[self.seed] * direction * error.clamp(min=typical) * (
            error > 0
        )

    def _rank(self, op: Any, x: torch.Tensor, moved: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if not x.ndim:
            return op(x, *args, **kwargs)
        given = named_arguments(op, (x, *args), kwargs)
        dim = given.get("dim", -1)
        order = torch.arange(x.shape[dim])
        if in_any_order(op, kwargs):  # the first seed takes equal values first to last, or last to first
            if self.seed:
                order = torch.randperm(len(order), generator=torch.Generator().manual_seed(self.seed))
            order = order.flip(0) if self.sign < 0 else order
        order = order.to(x.device)
        moved = moved.index_select(dim, order)
        if op is aten.topk.default:
            ranked = moved.sort(dim=dim, descending=given.get("largest", True), stable=True)
            indices = order[ranked.indices.narrow(dim, 0, given["k"])]
        else:
            indices = order[op(moved, *args, **kwargs)[1]]
        picks = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        return x.gather(dim, picks).view(indices.shape), indices


@dataclass(frozen=True)
class Selection:
    """One top-k, sort or argmax, kept so that other indices can be judged by the values that they select."""

    x: torch.Tensor
    exact: torch.Tensor
    dim: int
    indices: torch.Tensor  # with as many dimensions as x
    any_order: bool

    @classmethod
    def of(cls, op: Any, args: Any, kwargs: dict[str, Any], exact: Any, indices: torch.Tensor) -> "Selection":
        x, dim = args[0], named_arguments(op, args, kwargs).get("dim", -1 if op in RANKINGS else None)
        if dim is None or not x.ndim:
            x, exact, indices, dim = x.flatten(), exact.flatten(), indices.flatten(), 0
        indices = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
        return cls(x.clone(), exact.clone(), dim, indices.clone(), in_any_order(op, kwargs))

    def allows(self, slots: torch.Tensor, got: np.ndarray) -> bool:
        """`got` holds the indices that a backend gave for those places of the flattened result."""
        length, given = self.x.shape[self.dim], torch.tensor(got).to(self.x.device).flatten()
        if not ((given >= 0) & (given < length) & (given == given.long())).all():
            return False
        slots = slots.flatten()
        theirs = self.indices.flatten().index_put((slots,), given.long()).view(self.indices.shape)
        unseen = -1 - torch.arange(theirs.numel(), device=theirs.device)
        seen = unseen.index_put((slots,), given.long()).view(theirs.shape)
        if (seen.sort(self.dim).values.diff(dim=self.dim) == 0).any():
            return False  # one element was picked twice
        ours, others = (self.exact.gather(self.dim, each) for each in (self.indices, theirs))
        same = (ours == others) | (ours.isnan() & others.isnan())
        if not self.x.is_floating_point():
            return bool(same.all())
        noise = self._noise()
        reach = LIMIT * (noise.gather(self.dim, self.indices) + noise.gather(self.dim, theirs))
        if not self.any_order:  # the first of equal values wins, unless a near tie has shifted them all
            shifted = (~same).any(self.dim, keepdim=True)
            if (same & (theirs != self.indices) & ~shifted).any():
                return False
        return bool((same | ((ours - others).abs() <= reach)).all())

    def _noise(self) -> torch.Tensor:
        error = (self.x.double() - self.exact).abs().nan_to_num(0, 0, 0)
        typical = error.masked_fill(error == 0, torch.nan).nanmedian(self.dim, keepdim=True).values
        last_place = torch.finfo(self.x.dtype).eps / 2 * self.exact.abs().nan_to_num(0, 0, 0)
        return error.maximum(typical).maximum(last_place).nan_to_num(0)  # a row with no error is exact


class Selections:
    """Knows which tensors hold the indices of a selection, through views, copies and casts."""

    def __init__(self) -> None:
        self._held = WeakIdKeyDictionary()  # storage → its selection, and the slot of each element in that

    def note(
        self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, exact: Callable[[Any], Any]
    ) -> None:
        if op in SELECTIONS and args[0].numel() and is_plain(args[0]):
            indices = result[1] if op in RANKINGS else result
            slots = torch.arange(indices.numel(), device=indices.device).view(indices.shape)
            self._hold(indices, Selection.of(op, args, kwargs, exact(args[0]), indices), slots)
        elif op.overloadpacket in COPIES and result.element_size() >= 4 and (known := self._slots(args[0])):
            self._hold(result, *known)

    def forget(self, tensor: torch.Tensor) -> None:
        self._held.pop(tensor.untyped_storage(), None)

    def judge_of(self, leaf: Any) -> Callable[[np.ndarray], bool] | None:
        known = self._slots(leaf)
        return partial(known[0].allows, known[1]) if known else None

    def _hold(self, tensor: torch.Tensor, selection: Selection, slots: torch.Tensor) -> None:
        flat = slots.new_zeros(tensor.untyped_storage().nbytes() // tensor.element_size())
        flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(slots)
        self._held[tensor.untyped_storage()] = selection, flat, tensor.dtype

    def _slots(self, leaf: Any) -> tuple[Selection, torch.Tensor] | None:
        selection, flat, dtype = self._held.get(leaf.untyped_storage(), NONE) if is_plain(leaf) else NONE
        if not selection or dtype != leaf.dtype:
            return None
        return selection, flat.as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())


def is_plain(value: Any) -> bool:
    """A dense tensor, with its values in memory."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


# Rounding errors made on purpose, in the float64 shadow. `judge/parts.py` says what they are for.

# These only move values, and round nothing.
MOVES = {
    "clone", "cat", "stack", "copy", "index", "index_put", "index_select", "index_copy", "embedding",
    "gather", "where", "masked_fill", "_unsafe_view", "repeat", "flip", "roll", "constant_pad_nd", "tril",
    "triu", "topk", "sort", "max", "min", "amax", "amin", "max_pool2d_with_indices", "relu", "neg", "abs",
}  # fmt: skip
SUMS = {"sum", "nansum", "mean", "prod", "var", "var_mean", "std", "linalg_vector_norm"}
SCANS = {"cumsum", "cumprod", "logcumsumexp"}
# Accurate beside 1, and not beside a tiny result.
BOUNDED = {"sigmoid", "tanh", "erf", "erfc", "sin", "cos", "log", "log2", "log10", "_log_softmax", "acos"}
# The same, but an export spells them as several operations, each of which rounds to the model's dtype.
SPELT_OUT = {
    "softplus",
    "log1p",
    "expm1",
    "elu",
    "celu",
    "log_sigmoid_forward",
    "hardsigmoid",
    "asinh",
    "atanh",
}
GATES = {"gelu", "silu", "mish", "hardswish"}  # the input times such a function of it


class Shake:
    def __init__(self, seed: int = 0, sign: int = 1, narrowest: str = "") -> None:
        """`narrowest` is a dtype whose rounding every operation may have, whatever its own is."""
        self._generator, self._sign = torch.Generator().manual_seed(seed), sign
        self._least = SHAKE[narrowest] if narrowest else 0.0

    def share(self, tensor: torch.Tensor) -> float:
        return max(SHAKE[dtype_name(tensor)], self._least)

    def operand(self, op: Any, tensor: torch.Tensor, wide: torch.Tensor, as_tf32: bool) -> torch.Tensor:
        if _name(op) in MOVES:
            return wide
        share = max(self.share(tensor), SHAKE["float16"] if as_tf32 else 0)
        factors = [1 + share * each for each in self._noise_by_axis(wide)]
        shaken = wide * factors[0]
        for factor in factors[1:]:
            shaken *= factor
        # The ones of a mask are exact, and `1 - mask` is multiplied by a huge number.
        return torch.where(wide.abs() == 1, wide, shaken) if torch.Tag.pointwise in op.tags else shaken

    def result(self, op: Any, args: Any, tensor: torch.Tensor, wide: torch.Tensor) -> torch.Tensor:
        """The errors that an operation makes inside itself."""
        name, share, x = _name(op), self.share(tensor), next(iter(args), tensor)
        if op is torch.ops.aten.cumsum.default and x.ndim and x.dtype == tensor.dtype == torch.float32:
            # Eager keeps a running sum in float64. A plain loop drifts, most of all on equal terms.
            looped = torch.from_numpy(x.numpy(force=True).cumsum(args[1])).to(x.device)
            wide = wide + self._sign * 2 / OF_A_WHOLE * (looped - tensor).nan_to_num(0, 0, 0)
        slack = min(share, SLACK)
        if name in SUMS or name in SCANS:  # a plain loop loses more than eager's pairwise sums do
            terms = max(x.shape, default=1) if name in SCANS else x.numel() / max(tensor.numel(), 1)
            size = wide.abs() * min(share, SHAKE["float32"]) * math.sqrt(terms) / 16
        elif name == "_euclidean_dist" or (name == "_cdist_forward" and args[2] == 2):
            # It is the root of x² + y² - 2xy, which cancels where two points are near.
            squares = x.square().sum(-1)[..., None] + args[1].square().sum(-1)[..., None, :]
            size = (wide.square() + share * squares).sqrt() - wide
        elif name in BOUNDED:
            size = slack
        elif name in SPELT_OUT:
            size = max(slack, share / 16)
        elif name in GATES:
            size = max(slack, share / 4) * x.abs()
        else:
            return wide
        return wide + size * self.noise(wide)

    def noise(self, like: torch.Tensor) -> Any:
        return sum(self._noise_by_axis(like))

    def _noise_by_axis(self, like: torch.Tensor) -> list[torch.Tensor]:
        """One random vector along each axis costs far less than a number for each element of a weight."""
        axes = [axis for axis, length in enumerate(like.shape) if length > 1]
        shapes = [[like.shape[axis]] + [1] * (like.ndim - 1 - axis) for axis in axes] or [[]]
        draws = (
            torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")
            for shape in shapes
        )
        return [each.to(like.device) * self._sign / math.sqrt(len(shapes)) for each in draws]


def _name(op: Any) -> str:
    return op.overloadpacket.__name__.removesuffix("_")
