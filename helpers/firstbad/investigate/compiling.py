"""torch.compile for experiments."""

from collections.abc import Callable
from typing import Any

import torch

from firstbad.torch_compat import no_cached_graphs


def cold_compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `torch.compile`, but every call compiles afresh, so no trial inherits another's graph."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        with no_cached_graphs():
            return torch.compile(function, **options)(*args, **kwargs)

    return compiled
