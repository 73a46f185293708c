"""torch.export, lowered to core ATen and run as a module."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firstbad.judge.expected import Expected
from firstbad.search.contracts import Backend, Remedy, Stage, Suspects, Traits
from firstbad.search.recipe import Form, Recipe

EXPORTS = Traits(traces_as=("compiling", "exporting"))
LEAVES_TORCH = replace(EXPORTS, flattens=True, drops_constants=True, stateless=True)


class TorchBackend(Backend):
    """What torch's own backends share."""

    def yardstick(self, expected: Expected) -> Expected:
        from firstbad.subjects.torch.shadow import as_torch_allows

        return as_torch_allows(expected)

    def warm_up(self) -> None:
        import torch

        from firstbad.torch_compat import forget_compile_threads, new_graph_caches

        forget_compile_threads()
        with torch.device("cuda" if torch.cuda.is_initialized() else "cpu"):
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.SiLU()).eval()
            args = (torch.ones(4, 4),)
        # The first trial reports any failure.
        with contextlib.suppress(Exception), new_graph_caches(), torch.no_grad():
            self.build(model, args=args)(*args)


def export_step(form: Form, extra: str = "") -> str:
    return f"program = torch.export.export({form.arguments}{extra})"


@dataclass(frozen=True)
class Export(TorchBackend):
    name = "export"
    title = "torch.export"
    traits = EXPORTS

    decompose: bool = True
    strict: bool | None = None

    def recipe(self, form: Form) -> Recipe:
        step = export_step(form, "" if self.strict is None else f", strict={self.strict}")
        lowered = "program.run_decompositions()" if self.decompose else "program"
        return Recipe(f"{lowered}.module()", [step], reads=form.names)

    def stages(self) -> Sequence[Stage]:
        return [("tracing", Export(decompose=False)), ("decomposition", None)]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        variants = {
            "Use the program as it is traced, without decomposing it.": Export(decompose=False),
            "Trace with Dynamo.": Export(strict=True),
            "Trace without Dynamo.": Export(strict=False),
        }
        return ((sentence, variant) for sentence, variant in variants.items() if suspects.mended_by(variant))


FOR_MODELS = Export
