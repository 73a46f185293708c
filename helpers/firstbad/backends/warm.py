"""The warm-up that torch's backends share."""

import contextlib
from typing import ClassVar

from firstbad.locate.backend import Backend


class TorchBackend(Backend):
    traces_as: ClassVar[tuple[str, ...]] = ("compiling", "exporting")

    def warm_up(self) -> None:
        import torch

        from firstbad.torch_compat import forget_compile_threads, no_cached_graphs

        forget_compile_threads()
        model, args = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()).eval(), (torch.ones(4, 4),)
        with (
            contextlib.suppress(Exception),
            no_cached_graphs(),
            torch.no_grad(),
        ):  # the first trial reports it
            self.build(model, args=args)(*args)
