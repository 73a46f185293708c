"""Functions that are copied into workarounds. Each uses only torch and those that are copied with it."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def cast(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def cast_inputs(module: torch.nn.Module, dtype: torch.dtype) -> None:
    module.register_forward_pre_hook(lambda _, *inputs: cast(inputs, dtype), with_kwargs=True)


def narrow(model: torch.nn.Module, dtype: torch.dtype, keep: list[str]) -> None:
    wide = {module for name in keep for module in model.get_submodule(name).modules()}
    copies = {}  # a tied weight stays tied, unless only one of its owners is kept
    for module in model.modules():
        own = torch.float32 if module in wide else dtype
        for name, weight in list(module.named_parameters(recurse=False)):
            if (weight, own) not in copies:
                copies[weight, own] = torch.nn.Parameter(cast(weight.data, own), weight.requires_grad)
            setattr(module, name, copies[weight, own])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, cast(buffer, own))
    for name in keep:
        cast_inputs(model.get_submodule(name), torch.float32)


def cast_results(model: torch.nn.Module, dtype: torch.dtype, keep: list[str]) -> None:
    for name in keep:
        model.get_submodule(name).register_forward_hook(lambda _, __, output: cast(output, dtype))


def cast_where_needed(model: torch.nn.Module, dtype: torch.dtype, keep: list[str]) -> None:
    """The results of those modules stay in float32, up to the next layer that needs its weights' dtype."""
    wide = {module for name in keep for module in model.get_submodule(name).modules()}
    for module in set(model.modules()) - wide:
        is_built_in = type(module).__module__.startswith("torch.nn")
        if any(is_built_in or weight.ndim > 1 for weight in module.parameters(recurse=False)):
            cast_inputs(module, dtype)


def saving_all() -> Any:
    from torch._functorch.partitioners import default_partition
    from torch._inductor.custom_graph_pass import CustomPartitionerFn

    class SavingAll(CustomPartitionerFn):
        def __call__(self, graph: Any, inputs: Any, **settings: Any) -> Any:
            return default_partition(graph, inputs, num_fwd_outputs=settings["num_fwd_outputs"])

        def uuid(self) -> str:
            return "saving all"

    return SavingAll()


def as_module(function: Any) -> torch.nn.Module:
    class Function(torch.nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    return Function().eval()


def resized(call: Any, shapes: dict[int, tuple[int, ...]]) -> Any:
    def resize(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(shapes[id(x)]) if id(x) in shapes else x

    return torch.utils._pytree.tree_map_only(torch.Tensor, resize, call)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, dict | list | tuple):
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        value = [*(getattr(value, name, None) for name in slots), *getattr(value, "__dict__", {}).values()]
    parts = value.values() if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in tensors_in(part)]


def register(kind: type) -> None:
    def with_keys(value: Any) -> Any:
        return [(torch.utils._pytree.GetAttrKey(k), x) for k, x in vars(value).items()], list(vars(value))

    def rebuild(values: Any, names: Any) -> Any:
        value: Any = object.__new__(kind)
        vars(value).update(zip(names, values, strict=True))
        return value

    torch.utils._pytree.register_pytree_node(
        kind,
        lambda value: (list(vars(value).values()), list(vars(value))),
        rebuild,
        serialized_type_name=kind.__qualname__,
        flatten_with_keys_fn=with_keys,
    )
