"""One host model, and backends with planted faults. The backends are stand-ins: they trace, then edit."""

import subprocess
import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle, nn.Linear(8, 8)

    def forward(self, x):
        return x + self.last(self.middle(self.first(x)))


class Host(nn.Module):
    """Four blocks, of which those named get another middle."""

    def __init__(self, **middles):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleDict({name: Block(middles.get(name, torch.tanh)) for name in "abcd"})
        self.eval()

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def inputs(length=6):
    return (torch.randn(2, length, 8, generator=torch.Generator().manual_seed(length)),)


def planted(model, args):
    """Its sin is off by 1%, its cos too but only when fused with exp, and it fails on erf and on lgamma."""
    import ctypes

    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(model)(*args)
    for node in graph.graph.nodes:
        name, users = str(node.target), [str(user.target) for user in node.users]
        if name == "aten.erf.default":
            raise NotImplementedError(f"no kernel for node {node.name} of this backend")
        if name == "aten.lgamma.default":
            ctypes.string_at(0)
        if name == "aten.sin.default" or (name == "aten.cos.default" and users == ["aten.exp.default"]):
            with graph.graph.inserting_before(node):
                node.args = (graph.graph.call_function(torch.mul, (node.args[0], 1.01)),)
        if name == "aten.atan.default":
            with graph.graph.inserting_before(node):
                node.args = (graph.graph.call_method("double", node.args),)
    graph.recompile()
    return graph


def blamed(diagnosis):
    return [(culprit.module, culprit.ops) for culprit in diagnosis.culprits]


def run_repro(folder):
    return subprocess.run([sys.executable, "repro.py"], cwd=folder, capture_output=True).returncode
