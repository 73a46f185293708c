"""What torch's own backends share."""

import contextlib
from typing import ClassVar

from firstbad.locate.backend import Backend
from firstbad.locate.expected import Expected
from firstbad.locate.tf32 import UnderTf32


class TorchBackend(Backend):
    traces_as: ClassVar[tuple[str, ...]] = ("compiling", "exporting")

    def yardstick(self, expected: Expected) -> Expected:
        """On a GPU, a compiler may pick a TF32 kernel where eager does not, as far as torch's flags allow."""
        from firstbad.torch_graphs.tf32 import allowed_on_a_gpu

        on_a_gpu = any(getattr(leaf, "is_cuda", False) for leaf in expected.eager.values())
        tf32 = allowed_on_a_gpu() if on_a_gpu else None
        return UnderTf32.around(expected, uses=tf32) if tf32 else expected

    def warm_up(self) -> None:
        import torch

        from firstbad.torch_compat import forget_compile_threads, new_graph_caches

        forget_compile_threads()
        model, args = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()).eval(), (torch.ones(4, 4),)
        # The first trial reports any failure.
        with contextlib.suppress(Exception), new_graph_caches(), torch.no_grad():
            self.build(model, args=args)(*args)
