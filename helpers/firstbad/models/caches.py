"""transformers' key-value caches, whose constructors change between releases."""

import inspect
from typing import Any


def static_cache(model: Any, batch: int, length: int) -> Any:
    from transformers import StaticCache

    accepted = inspect.signature(StaticCache.__init__).parameters
    batch_name = next((name for name in ("max_batch_size", "batch_size") if name in accepted), None)
    if "args" in accepted:  # 4.54 and 4.55 hand everything on to their base class
        batch_name = "max_batch_size"
    # From 4.56 the cache takes its batch, device and dtype from the first keys that it is given.
    layout = {batch_name: batch, "device": model.device, "dtype": model.dtype} if batch_name else {}
    return StaticCache(config=model.config, max_cache_len=length, **layout)
