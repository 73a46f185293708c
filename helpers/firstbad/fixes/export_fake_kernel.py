"""Give efficient attention a fake kernel that puts its dropout seed on the CPU (pytorch/TensorRT#3408)."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import _disable_current_modes

EFFICIENT = torch.ops.aten._scaled_dot_product_efficient_attention.default


def fake_scalar(mode: FakeTensorMode, device: str) -> FakeTensor:
    """Made by hand: while real tensors are propagated, a factory function would also run on that device."""
    with _disable_current_modes():
        return FakeTensor(mode, torch.empty((), dtype=torch.int64, device="meta"), torch.device(device))


def right_fake_kernel(mode: FakeTensorMode, op: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
    with in_kernel_invocation_manager(mode):
        attention, log_sum_exp, _, _ = op(query, *args, **kwargs)
    beside_query = [FakeTensor(mode, each, query.device) for each in (attention, log_sum_exp)]
    return *beside_query, fake_scalar(mode, "cpu"), fake_scalar(mode, "cpu")  # the seed and the offset


def mend_efficient_attention() -> ExitStack:
    """Apply the fix now. Take it off with `.close()`, or use the result in a `with` statement."""
    undo = ExitStack()
    undo.callback(FakeTensorMode.cache_clear)
    undo.enter_context(patch.dict(fake_impls.op_implementations_dict, {EFFICIENT: right_fake_kernel}))
    FakeTensorMode.cache_clear()
    return undo
