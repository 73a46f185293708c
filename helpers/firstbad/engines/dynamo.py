"""Compile with Torch-TensorRT, so that the result is called as the model is, wherever that lives."""

import importlib
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_leaves, tree_map_only


class NotRun(Exception):
    """Nothing ran on TensorRT, which says nothing about the model."""

    build_ending = "not run"


def moved(value: Any, device: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(device).contiguous(), value)  # it refuses other strides


def gpu_for(home: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        raise NotRun("Torch-TensorRT needs a GPU, and torch finds none.")
    return home if home.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def engines_in(module: Any) -> list[Any]:
    """With require_full_compilation, the module itself may be the one engine."""
    return [each for each in module.modules() if type(each).__name__.endswith("TorchTensorRTModule")]


def bound_sizes(program: Any, calls: Any) -> None:
    """An engine needs a range for each dynamic size. With none, Torch-TensorRT raises or guesses."""
    nodes = {node.name: node for node in program.graph.nodes}
    versions = zip(*map(tree_leaves, calls), strict=True)
    for name, given in zip(program.graph_signature.user_inputs, versions, strict=True):
        for dim, size in enumerate(nodes[name].meta["val"].shape if torch.is_tensor(given[0]) else ()):
            if isinstance(size, torch.SymInt):
                # One more than the largest, or a size of 2 would become a constant.
                torch._check(size <= max(each.shape[dim] for each in given) + 1)


def compile_for_gpu(program: Any, calls: Any = (), **settings: Any) -> Any:
    """`calls` are (args, kwargs) pairs that span the sizes to build for."""
    inputs = program.example_inputs
    home = next((x.device for x in tree_leaves(inputs) if torch.is_tensor(x)), torch.device("cpu"))
    gpu = gpu_for(home)
    try:
        torch_tensorrt = importlib.import_module("torch_tensorrt")
    except Exception as error:
        raise NotRun(f"Torch-TensorRT cannot be imported ({type(error).__name__}: {error}).") from None
    if calls:
        bound_sizes(program, calls)
    program = move_to_device_pass(program, gpu)  # its weights, and the tensors that it makes
    args, kwargs = moved(inputs, gpu)
    module = torch_tensorrt.dynamo.compile(program, arg_inputs=list(args), kwarg_inputs=kwargs, **settings)
    if not engines_in(module):
        raise NotRun("The whole model fell back to torch, so this says nothing about TensorRT.")
    module.register_forward_pre_hook(lambda _, *given: moved(given, gpu), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: moved(output, home))
    return module
