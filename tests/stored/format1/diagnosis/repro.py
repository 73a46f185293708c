"""The backend gives a wrong result for sin.

Exits 1 while the bug shows, 0 when it does not, and 125 when it cannot tell.
"""

import sys
import traceback

import torch
from torch.utils._pytree import tree_leaves


class Repro(torch.nn.Module):
    def forward(self, x):
        return torch.sin(x)


def make():
    torch.manual_seed(0)
    x = torch.normal(0, 0.6, (2, 6, 8)).clamp(-2.0, 2.0)
    return Repro().eval(), [(x,)]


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


backend = planted


def build(model, args):
    return backend(model, args)


@torch.no_grad()
def run(prepare):
    model, calls = make()
    function = prepare(model, calls[0])
    outputs = [function(*args) for args in calls]
    return tree_leaves(outputs)


def main():
    try:
        expected = run(lambda model, args: model)
    except Exception:
        traceback.print_exc()
        return 125
    try:
        actual = run(build)
    except Exception:
        traceback.print_exc()
        return 125
    try:
        for got, want in zip(actual, expected, strict=True):
            atol = 1e-05 if want.is_floating_point() or want.is_complex() else 0
            torch.testing.assert_close(got, want, rtol=0, atol=atol, equal_nan=True)
    except (AssertionError, TypeError, ValueError) as difference:
        print("The bug shows:", difference)
        return 1
    print("The results agree.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
