"""A small model with a real bug of Inductor in it: pytorch#191499, as of torch 2.16."""

import torch
from torch import nn


class LowestCode(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes = (x.sigmoid() * 200 + 20).to(torch.uint8)
        return codes.amin(dim=-1)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.pool, self.head = nn.Linear(8, 20), LowestCode(), nn.Linear(6, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.pool(self.stem(x)) / 255)


def build() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Encoder().eval(), (torch.randn(4, 6, 8),)
