"""What torch's own backends share."""

import contextlib
from typing import ClassVar

from firstbad.locate.backend import Backend
from firstbad.locate.expected import Expected


class TorchBackend(Backend):
    traces_as: ClassVar[tuple[str, ...]] = ("compiling", "exporting")

    def yardstick(self, expected: Expected) -> Expected:
        from firstbad.torch_graphs.tf32 import as_torch_allows

        return as_torch_allows(expected)

    def warm_up(self) -> None:
        import torch

        from firstbad.torch_compat import forget_compile_threads, new_graph_caches

        forget_compile_threads()
        model, args = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()).eval(), (torch.ones(4, 4),)
        # The first trial reports any failure.
        with contextlib.suppress(Exception), new_graph_caches(), torch.no_grad():
            self.build(model, args=args)(*args)
