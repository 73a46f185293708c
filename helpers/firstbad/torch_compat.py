"""Private torch settings that several parts need, for torch 2.5 to 2.16."""

from collections.abc import Iterator
from contextlib import contextmanager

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
