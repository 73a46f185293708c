"""TF32 on any device, for the operations that a GPU's matrix units run."""

import re
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from firstbad.locate.expected import Expected, Tf32
from firstbad.locate.tf32 import UnderTf32

PRODUCTS = re.compile(r"(add|addb|badd)?b?mm|.*convolution.*|.*attention.*|.*rnn.*|_transformer_encoder.*")
DROPPED_BITS = 13


def uses_tf32(op: Any, tf32: Tf32 | None) -> bool:
    name = op.overloadpacket.__name__
    if not (tf32 and PRODUCTS.fullmatch(name)):
        return False
    return tf32.convolutions if "convolution" in name or "rnn" in name else tf32.products


def allowed_on_a_gpu() -> Tf32 | None:
    """Where torch's settings let its own compilers use TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from torch 2.9, reading the older flags raises once these are set
        found = Tf32(matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32")
    else:
        found = Tf32(matmul.allow_tf32, cudnn.allow_tf32)
    return found if found.products or found.convolutions else None


def as_torch_allows(expected: Expected) -> Expected:
    """On a GPU, a compiler may pick a TF32 kernel where eager does not, as far as torch's flags allow."""
    on_a_gpu = any(getattr(leaf, "is_cuda", False) for leaf in expected.eager.values())
    tf32 = allowed_on_a_gpu() if on_a_gpu else None
    return UnderTf32.around(expected, uses=tf32) if tf32 else expected


def as_tf32(op: Any, args: Any, tf32: Tf32 | None) -> Any:
    """The arguments as the operation would read them."""
    if not (tf32 and uses_tf32(op, tf32)):
        return args
    name = op.overloadpacket.__name__
    truncates = tf32.convolutions_truncate if "convolution" in name else tf32.truncates
    half = 0 if truncates else 1 << (DROPPED_BITS - 1)

    def cut(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.ndim < 2 or x.layout != torch.strided:
            return x
        short = ((x.contiguous().view(torch.int32) + half) & -(1 << DROPPED_BITS)).view(torch.float32)
        return torch.where(short.isfinite(), short, x)

    added = int("add" in name)  # the first argument of addmm is a bias
    return (*args[:added], *tree_map_only(torch.Tensor, cut, tuple(args[added:])))
