"""The backward pass of a call, the same for eager, for a backend and for repro.py."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from firstbad.judge.leaves import Gradient


def backward(outputs: list[Any]) -> None:
    """A lone scalar is a loss. Other outputs get seeded weights, which every dtype holds exactly."""
    seeded, roots, weights = torch.Generator().manual_seed(0), [], []
    floats = [x for x in outputs if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())]
    for x in floats:
        weight = (2 * torch.randint(-48, 48, x.shape, generator=seeded, device="cpu") + 1).to(x) / 64
        if x.requires_grad:
            roots.append(x)
            weights.append(torch.ones_like(x) if len(floats) == 1 and x.ndim == 0 else weight)
    with torch.autocast(roots[0].device.type if roots else "cpu", enabled=False):
        torch.autograd.backward(roots, weights)


def leaf_name(tensor_name: str) -> Gradient:
    return Gradient(f"the gradient of {tensor_name}")


def roots_among(outputs: Mapping[str, Any]) -> list[Any]:
    """The model's own loss, if it returns one by that name."""
    losses = [x for name, x in outputs.items() if name in ("output.loss", "output['loss']")]
    return losses if losses and getattr(losses[0], "ndim", None) == 0 else list(outputs.values())


def reached_from(roots: list[Any]) -> list[torch.Tensor]:
    """Each tensor whose `grad` a backward pass would set."""
    pending, seen, found = [getattr(x, "grad_fn", None) for x in roots], set(), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [each for each, _ in node.next_functions]
    return found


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
