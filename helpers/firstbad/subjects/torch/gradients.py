"""The backward pass of a call, the same for eager, for a backend and for repro.py."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from firstbad.judge.leaves import Gradient


def backward(outputs: list[Any]) -> None:
    """A scalar is a loss. Other outputs get seeded weights, which every dtype holds exactly."""
    seeded, roots, weights = torch.Generator().manual_seed(0), [], []
    floats = [x for x in outputs if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())]
    has_a_loss = any(x.ndim == 0 for x in floats)
    for x in floats:
        odd = 2 * torch.randint(-48, 48, x.shape, generator=seeded, device="cpu") + 1
        scale = 64 << (x.numel().bit_length() // 2 if has_a_loss else 0)  # or it would drown the loss
        if x.requires_grad:
            roots.append(x)
            weights.append(odd.to(x) / scale if x.ndim else torch.full_like(x, 0.75))
    with torch.autocast(roots[0].device.type if roots else "cpu", enabled=False):
        torch.autograd.backward(roots, weights)


def leaf_name(tensor_name: str) -> Gradient:
    return Gradient(f"the gradient of {tensor_name}")


def behind_a_loss(outputs: Mapping[str, Any]) -> set[str]:
    """The outputs that a scalar is computed from, such as logits. Its backward covers them."""
    losses = [x for x in outputs.values() if torch.is_tensor(x) and x.ndim == 0]
    nodes = set(_nodes_behind(losses))
    return {name for name, x in outputs.items() if torch.is_tensor(x) and x.ndim and x.grad_fn in nodes}


def reached_from(roots: list[Any]) -> list[torch.Tensor]:
    """Each tensor whose `grad` a backward pass would set."""
    return [node.variable for node in _nodes_behind(roots) if hasattr(node, "variable")]


def _nodes_behind(roots: list[Any]) -> list[Any]:
    pending = [getattr(x, "grad_fn", None) for x in roots]
    seen: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [each for each, _ in node.next_functions]
    return list(seen)


def gradients_of(roots: list[Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Their `grad` is as it was afterwards."""
    first: dict[int, str] = {}  # a tied weight has several names
    named = {
        name: x
        for name, x in tensors.items()
        if x.requires_grad and x.is_leaf and first.setdefault(id(x), name) == name
    }
    with _without_grads(list(named.values())):
        try:
            backward(roots)
        except Exception as error:
            error.firstbad_in_backward = True  # type: ignore[attr-defined]
            raise
        return {leaf_name(name): x.grad for name, x in named.items() if x.grad is not None}


@contextmanager
def _without_grads(tensors: list[torch.Tensor]) -> Iterator[None]:
    before = [x.grad for x in tensors]
    for x in tensors:
        x.grad = None
    try:
        yield
    finally:
        for x, grad in zip(tensors, before, strict=True):
            x.grad = grad
