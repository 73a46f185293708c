"""A small model for each symptom. Name one as a MODEL, such as bugs.py:pooling."""

import torch
import torch.nn.functional as F
from torch import nn

Case = tuple[nn.Module, tuple[torch.Tensor]]


class Pool(nn.Module):  # pytorch#105349
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(x, 3, divisor_override=2)


class Norm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + 1e-6)


class Ranking(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.sort(dim=-1).values


def _after_a_layer(name: str, module: nn.Module, width: int, scale: float = 1) -> Case:
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Linear(8, width))
    model.add_module(name, module)
    return model.eval(), (scale * torch.randn(1, 6, 8),)


def pooling() -> Case:
    """Wrong once it is exported to ONNX."""
    return _after_a_layer("pool", Pool(), width=6)


def overflow() -> Case:
    """Wrong in float16."""
    return _after_a_layer("norm", Norm(), width=32, scale=300)


def long_sort() -> Case:
    """TensorRT refuses it."""
    return _after_a_layer("ranking", Ranking(), width=4000)
