"""torch.export, lowered to core ATen and run as a module."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from firstbad.judge.expected import Expected
from firstbad.search.contracts import Backend, Suspects

# What torch's own backends share.


class TorchBackend(Backend):
    traces_as: ClassVar[tuple[str, ...]] = ("compiling", "exporting")

    def yardstick(self, expected: Expected) -> Expected:
        from firstbad.subjects.torch.shadow import as_torch_allows

        return as_torch_allows(expected)

    def warm_up(self) -> None:
        import torch

        from firstbad.torch_compat import forget_compile_threads, new_graph_caches

        forget_compile_threads()
        model, args = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()).eval(), (torch.ones(4, 4),)
        # The first trial reports any failure.
        with contextlib.suppress(Exception), new_graph_caches(), torch.no_grad():
            self.build(model, args=args)(*args)


def export_call(dynamic: bool, extra: str = "") -> str:
    return (
        f"torch.export.export(model, args, kwargs=kwargs{', dynamic_shapes=dynamic_shapes' * dynamic}{extra})"
    )


@dataclass(frozen=True)
class Export(TorchBackend):
    name = "export"
    title = "torch.export"
    last_stage = "decomposition"

    decompose: bool = True
    strict: bool | None = None

    def recipe(self, dynamic: bool) -> str:
        call = export_call(dynamic, "" if self.strict is None else f", strict={self.strict}")
        lowered = ".run_decompositions()" * self.decompose
        return f"import torch\n\nprogram = {call}\ncompiled = program{lowered}.module()"

    def stages(self) -> Sequence[tuple[str, Backend]]:
        return [("tracing", Export(decompose=False))]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        variants = {
            "Use the program as it is traced, without decomposing it.": Export(decompose=False),
            "Trace with Dynamo.": Export(strict=True),
            "Trace without Dynamo.": Export(strict=False),
        }
        return ((sentence, variant) for sentence, variant in variants.items() if suspects.mended_by(variant))


FOR_MODELS = Export
