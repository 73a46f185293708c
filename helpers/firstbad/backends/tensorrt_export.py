"""torch's ONNX exporter, then TensorRT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from firstbad.backends.onnx_export import ExportedToOnnxRuntime, OnnxExport
from firstbad.backends.onnx_runtime import UNOPTIMISED
from firstbad.backends.tensorrt import TensorRT
from firstbad.locate.backend import Backend, Suspects


@dataclass(frozen=True)
class ExportedToTensorRT(TensorRT):
    flattens = True
    drops_constants = True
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
        imports = ["import torch", "from firstbad.engines.exported import OnTensorRT", *self._stopping()]
        if self.marked or self.precise:
            imports.append("from firstbad.engines.edits import compute_in_float32, made_in")
        marked, precise = (
            f"made_in(program.model.graph, {list(each)})" for each in (self.marked, self.precise)
        )
        lines = self.export.lines("program", dynamic)
        if self.precise and not self.is_weak:
            lines.append(f"compute_in_float32(program.model.graph, {precise})")
        lines += self._build("OnTensorRT(program", marked, precise)
        return "\n\n\n".join(["\n".join(imports), *self.export.helpers(), "\n".join(lines)])

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        for sentence, export in self.export.alternatives(suspects.lowered):
            if suspects.mended_by(variant := replace(self, export=export)):
                yield sentence, variant
        yield from self._in_the_engine(suspects, suspects.modules, on_pieces=False)


FOR_MODELS = ExportedToTensorRT
