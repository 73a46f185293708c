"""torch's ONNX exporter, then TensorRT."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from firstbad.backends import recipes
from firstbad.backends.onnx_export import ExportedToOnnxRuntime, OnnxExport
from firstbad.backends.onnx_runtime import UNOPTIMISED
from firstbad.backends.tensorrt import TensorRT
from firstbad.locate.backend import Backend, Suspects


@dataclass(frozen=True)
class ExportedToTensorRT(TensorRT):
    flattens = True
    traces_as = ExportedToOnnxRuntime.traces_as

    export: OnnxExport = OnnxExport()

    def needs(self) -> list[str]:
        return ["torch", "onnxscript", *super().needs()]

    def warm_up(self) -> None:
        super().warm_up()
        self.without_the_engine().warm_up()

    def without_the_engine(self) -> Backend:
        return ExportedToOnnxRuntime(UNOPTIMISED, self.export)

    def recipe(self, dynamic: bool) -> str:
        helpers = self._helpers(edits=bool(self.marked or self.precise))
        helpers.append(re.sub(r"from firstbad.*\n", "", recipes.source("engine_for_torch")))
        marked, precise = (
            f"made_in(program.model.graph, {list(each)})" for each in (self.marked, self.precise)
        )
        lines = self.export.lines("program", dynamic)
        lines += [f"compute_in_float32(program.model.graph, {precise})"] * bool(
            self.precise and not self.is_weak
        )
        lines += self._build("OnTensorRT(program", marked, precise)
        return "\n\n\n".join([*helpers, "\n".join(lines)])

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        for sentence, export in self.export.alternatives(suspects.lowered):
            if suspects.mended_by(variant := replace(self, export=export)):
                yield sentence, variant
        yield from self._in_the_engine(suspects, suspects.modules, on_pieces=False)


FOR_MODELS = ExportedToTensorRT
