"""Keep a module's plain tensors safe through a pass on the meta device (TensorRT-LLM#9563)."""

from contextlib import ExitStack

import torch


def tensors_as_buffers(model: torch.nn.Module) -> ExitStack:
    """Make each plain tensor attribute a buffer, which whatever saves and restores a model's tensors can see.

    Checkpoints do not change. Take the fix off with `.close()`, or use the result in a `with` statement.
    """
    undo = ExitStack()
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, torch.Tensor):
                delattr(module, name)
                module.register_buffer(name, value, persistent=False)
                undo.callback(_make_plain, module, name)
    return undo


def _make_plain(module: torch.nn.Module, name: str) -> None:
    value = getattr(module, name)
    delattr(module, name)
    setattr(module, name, value)
