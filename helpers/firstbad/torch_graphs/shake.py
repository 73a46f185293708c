"""Rounding errors made on purpose, in the float64 shadow. `locate/parts.py` says what they are for."""

import math
from typing import Any

import torch

from firstbad.locate.leaves import dtype_name
from firstbad.locate.parts import OF_A_WHOLE, SHAKE, SLACK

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
