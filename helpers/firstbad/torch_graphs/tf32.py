"""TF32 on any device, for the operations that a GPU's matrix units run."""

import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

PRODUCTS = re.compile(r"(add|addb|badd)?b?mm|.*convolution.*|.*attention.*|.*rnn.*|_transformer_encoder.*")
DROPPED_BITS = 13


def as_tf32(op: Any, args: Any, truncate: bool) -> Any:
    """Matrix products round their operands unless `truncate`, and convolutions always truncate."""
    name = op.overloadpacket.__name__
    if not PRODUCTS.fullmatch(name):
        return args
    half = 0 if truncate or "convolution" in name else 1 << (DROPPED_BITS - 1)

    def cut(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.ndim < 2 or x.layout != torch.strided:
            return x
        short = ((x.contiguous().view(torch.int32) + half) & -(1 << DROPPED_BITS)).view(torch.float32)
        return torch.where(short.isfinite(), short, x)

    added = int("add" in name)  # the first argument of addmm is a bias
    return (*args[:added], *tree_map_only(torch.Tensor, cut, tuple(args[added:])))
