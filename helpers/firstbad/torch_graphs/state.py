"""What a call can change: a model's buffers and attributes, and its inputs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from firstbad.locate.leaves import leaves

NOT_STATE = set(vars(torch.nn.Module())) - {"_buffers"}


def tensors_in(value: Any, name: str) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(value, name).items() if isinstance(leaf, torch.Tensor)}


def fresh[T](value: T) -> T:
    """A copy that keeps strides, shared storage and dynamic marks, all of which clone() would lose."""
    with_history = [each for each in tensors_in(value, "").values() if not each.is_leaf]
    detached = {id(each): copy.deepcopy(each.detach()) for each in with_history}
    for each in with_history:
        vars(detached[id(each)]).update(vars(each))
    return copy.deepcopy(value, detached)


def frozen(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Buffers, parameters and plain tensor attributes, by name."""
    state: dict[str, torch.Tensor] = {}
    for path, module in model.named_modules():
        prefix = f"{path}.".replace("_orig_mod.", "").lstrip(".")
        own = {**module._parameters, **module._buffers, **vars(module)}
        state |= {prefix + name: value for name, value in own.items() if isinstance(value, torch.Tensor)}
    return state


@contextmanager
def restoring(model: torch.nn.Module) -> Iterator[Callable[[Any], None]]:
    """Put the model back as it was. Yields a function to call before any tensor is written to.

    Parameters are too large to copy on the chance that the model writes to them.
    """
    attributes = [
        (module, name, value, copy.copy(value) if type(value) in (list, dict) or name == "_buffers" else None)
        for module in model.modules()
        for name, value in vars(module).items()
        if name not in NOT_STATE
    ]
    names = {module: set(vars(module)) for module in model.modules()}
    held = [
        (module._buffers, {k: v for k, v in vars(module).items() if k not in NOT_STATE}) for module in names
    ]
    saved = {
        id(each): (each, each.detach().clone())
        for each in tensors_in(held, "").values()
        if not isinstance(each, torch.nn.Parameter) and not each.is_meta
    }
    parameters = {
        each.untyped_storage().data_ptr(): each
        for each in model.parameters()
        if type(each) is torch.nn.Parameter
    }

    def before_write(tensor: Any) -> None:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        parameter = parameters.get(tensor.untyped_storage().data_ptr()) if is_dense else None
        if parameter is not None and id(parameter) not in saved:
            saved[id(parameter)] = parameter, parameter.detach().clone()

    try:
        yield before_write
    finally:
        for module, known in names.items():
            for name in set(vars(module)) - known:
                del vars(module)[name]
        for module, name, value, contents in attributes:
            vars(module)[name] = value
            if contents is not None:
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(contents)
        for tensor, before in saved.values():
            if tensor.shape != before.shape:
                tensor.data = before
            elif not same(tensor, before):
                tensor.data.copy_(before)


def own_random_state() -> Any:
    return torch.random.fork_rng(devices=None if torch.cuda.is_initialized() else [])


def same(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and (a == b or a != a)
    if a.shape != b.shape or a.dtype != b.dtype or a.is_meta or b.is_meta:
        return a.is_meta and b.is_meta
    a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
