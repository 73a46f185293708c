"""Run a model in eager with each primitive operation handed to a check, and leave it as it was."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from firstbad.models.load import as_calls, as_module
from firstbad.torch_compat import not_compiling
from firstbad.torch_graphs.places import Place, locating
from firstbad.torch_graphs.shadow import written_by
from firstbad.torch_graphs.state import fresh, own_random_state, restoring

Here = Callable[[], Place]
Visit = Callable[
    [Any, tuple[Any, ...], dict[str, Any], Here], Any
]  # runs the operation, and gives its result


class Visiting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, visit: Visit, here: Here, before_write: Callable[[Any], None] = lambda _: None
    ) -> None:
        super().__init__()
        self._visit, self._here, self._before_write = visit, here, before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        for tensor in written_by(op, args, kwargs):
            self._before_write(tensor)
        return self._visit(op, args, kwargs, self._here)


def visit_operations(visit: Visit, model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
    module = as_module(model)
    with (
        restoring(module) as before_write,
        own_random_state(),
        torch.no_grad(),
        not_compiling(),
        locating(module, sys._getframe()) as here,
    ):
        for call in map(fresh, as_calls(args, kwargs)):
            with Visiting(visit, here, before_write):
                module(*call.args, **call.kwargs)
