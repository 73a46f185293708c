"""Mend a hand-written decoding loop that skips a cache slot or drops the mask (transformers#35626)."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary


def step_arguments(earlier: torch.Tensor, new: torch.Tensor) -> dict[str, torch.Tensor]:
    """What one step must be told, given the masks of the cached tokens and of the new ones."""
    mask = torch.cat([earlier, new], dim=1)  # (batch, cached + new): the mask grows, and is never dropped
    if not mask[:, -1].all():
        raise ValueError("A row ends in padding. Pad on the left: tokenizer.padding_side = 'left'.")
    first_free, end = earlier.shape[1], mask.shape[1]
    return {
        "cache_position": torch.arange(first_free, end, device=mask.device),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, first_free:],
    }


def keep_cache_in_step(model: torch.nn.Module) -> RemovableHandle:
    """Correct each call of `model` that has a cache, from its prompt on.

    Take the fix off with `.remove()`, or use the result in a `with` statement.
    """
    masks = WeakIdKeyDictionary()  # for each cache, the mask of the tokens in it

    def correct(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache: Any = kwargs.get("past_key_values", kwargs.get("cache"))
        given = kwargs.get("attention_mask")
        if not hasattr(cache, "get_seq_length") or (given is not None and getattr(given, "ndim", 0) != 2):
            return None  # no cache, or masks that the caller has built in full, as generate() does
        tokens = next(
            t for t in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if t is not None
        )
        batch, count = tokens.shape[:2]

        asked, known = kwargs.get("cache_position"), masks.get(cache)
        if asked is None or known is None:
            filled = int(cache.get_seq_length())
        else:
            filled = min(int(asked[0]), known.shape[1])  # a loop may rewind, but not skip ahead
        mask = torch.ones(batch, filled + count, dtype=torch.long, device=tokens.device)
        if given is not None and given.shape[1] >= filled + count:
            mask[:] = given[:, : filled + count]
        elif known is not None and filled:
            mask[:, : min(filled, known.shape[1])] = known[:, :filled]
        step = step_arguments(mask[:, :filled], mask[:, filled:])
        masks[cache] = step["attention_mask"]
        return args, {**kwargs, **step}

    return model.register_forward_pre_hook(correct, with_kwargs=True)
