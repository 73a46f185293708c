"""Private torch settings that several parts need, for torch 2.5 to 2.16."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def no_cached_graphs() -> Iterator[None]:
    """Make Inductor's passes run. Its caches know nothing of patches, and would answer for other code."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch._dynamo.reset()
    try:
        with (
            inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
            autograd_config.patch(enable_autograd_cache=False),
        ):
            yield
    finally:
        torch._dynamo.reset()


@contextmanager
def as_if(*activities: str) -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` or `is_exporting()` true, as a tracer does."""
    with ExitStack() as flags:
        for name in activities:
            if hasattr(torch.compiler, "_session_flags"):  # from 2.16, each thread has its own
                flag = torch.compiler._session_flags(getattr(torch.compiler, f"_IS_{name.upper()}"))
            else:
                flag = patch.object(torch.compiler, f"_is_{name}_flag", True, create=True)
            flags.enter_context(flag)
        yield


def named_arguments(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def custom_op_kernels(name: str) -> list[Any]:
    """The real and fake functions of an operation made with `torch.library.custom_op`, as in "mine.scale"."""
    definition = torch._library.custom_ops.OPDEFS.get(name.replace(".", "::"))
    return list(filter(None, (definition._init_fn, definition._abstract_fn))) if definition else []


def dynamic_dims(tensor: torch.Tensor) -> list[int]:
    """The dimensions marked by `mark_dynamic` or `maybe_mark_dynamic`."""
    marks = (
        getattr(tensor, name, ()) for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")
    )
    return sorted({dim % tensor.ndim for dims in marks for dim in dims})


def mark_dynamic(tensor: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def forget_compile_threads() -> None:
    """A fork inherits Inductor's thread pool without its threads, and would wait on it for ever."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()
