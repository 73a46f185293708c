"""Keep Inductor from fusing attention when the fused kernel cannot carry the scale (pytorch#191203)."""

import math
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from firstbad.fixes import kept_on
from firstbad.torch_compat import no_cached_graphs

aten = torch.ops.aten


def scale_survives(match: Any) -> bool:
    """Would the fused kernel use the scale that the matched code uses?"""
    for name in ("inv_scale", "inv_scale_factor", "scale_factor"):
        if name in match.kwargs:  # handed on to `scale=`, which takes a plain number only
            return isinstance(match.kwargs[name], int | float) and match.kwargs[name] != 0
    # Not handed on: the kernel will divide by the square root of the head size, whatever the code says.
    head_size = match.kwargs["query"].meta["val"].shape[-1]
    return all(
        isinstance(divisor, int | float)
        and isinstance(head_size, int)
        and math.isclose(divisor, math.sqrt(head_size))
        for divisor in _score_divisors(match)
    )


def _score_divisors(match: Any) -> list[Any]:
    divisors = [node.args[1] for node in match.nodes if node.target is aten.div.Tensor]
    return [
        divisor.args[1] if getattr(divisor, "target", None) is aten.full.default else divisor
        for divisor in divisors
        if getattr(divisor, "target", None) is not aten.sum.dim_IntList  # the softmax's own division
    ]


def guard_attention_fusion() -> ExitStack:
    """Apply the fix now. Take it off with `.close()`, or use the result in a `with` statement.

    Both discard what the process has compiled. While the fix is on, Inductor's graph cache is off,
    since it may hold a wrong graph from an earlier run.
    """
    from torch._inductor.fx_passes.joint_graph import patterns

    apply = patterns.apply

    # Each pattern binds its check at the first compile, so the checks are wrapped as the pass runs.
    def guarded_apply(graph: Any) -> int:
        entries = {id(entry): entry for group in patterns.patterns.values() for entry in group}
        with ExitStack() as wrapped:
            for entry in entries.values():
                wrapped.callback(setattr, entry, "extra_check", entry.extra_check)
                entry.extra_check = _guarded(entry.extra_check)
            return apply(graph)

    undo = ExitStack()
    undo.enter_context(no_cached_graphs())
    undo.enter_context(patch.object(patterns, "apply", guarded_apply))
    return kept_on(undo)


def _guarded(check: Any) -> Any:
    def guarded_check(match: Any) -> bool:
        is_attention = {"query", "key", "value"} <= match.kwargs.keys()
        return (not is_attention or scale_survives(match)) and check(match)

    return guarded_check
