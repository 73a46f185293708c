"""Keep Inductor from computing a value twice when the backward pass tests it for equality."""

from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch.partitioners import default_partition
from torch._inductor import compile_fx

from firstbad.fixes import kept_on
from firstbad.torch_compat import no_cached_graphs


def compares_floats(graph: torch.fx.Graph) -> bool:
    """The backward of amin and amax finds the chosen element with `==`, which needs the very same bits."""
    tests = [node for node in graph.nodes if node.target is torch.ops.aten.eq.Tensor]
    return any(node.args[0].meta["val"].is_floating_point() for node in tests)


def save_compared_values() -> ExitStack:
    """In force until the result is closed. Other graphs keep their recomputation, which saves memory."""
    recomputing = compile_fx.min_cut_rematerialization_partition

    def partition(joint: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        if compares_floats(joint.graph):
            return default_partition(joint, inputs, num_fwd_outputs=settings["num_fwd_outputs"])
        return recomputing(joint, inputs, **settings)

    undo = ExitStack()
    undo.enter_context(no_cached_graphs())
    undo.enter_context(patch.object(compile_fx, "min_cut_rematerialization_partition", partition))
    return kept_on(undo)
