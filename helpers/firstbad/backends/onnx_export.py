"""torch's ONNX exporter, then ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firstbad.backends.export import export_call
from firstbad.backends.onnx_runtime import UNOPTIMISED, OnnxRuntime, gentler_sessions
from firstbad.backends.warm import TorchBackend
from firstbad.locate.backend import Backend, Suspects

OTHER_OPSETS = (23, 18)


@dataclass(frozen=True)
class OnnxExport:
    settings: str = ""
    decomposed: tuple[str, ...] = ()
    rewritten: tuple[str, ...] = ()  # operations that rewrites.py spells with others

    def helpers(self) -> list[str]:
        """The functions that `lines` needs."""
        if not self.rewritten:
            return []
        from firstbad.engines.rewrites import source_of

        return source_of(self.rewritten)

    def lines(self, target: str, dynamic: bool) -> list[str]:
        lines, source = [], f"model, args, kwargs=kwargs{', dynamic_shapes=dynamic_shapes' * dynamic}"
        if self.decomposed:
            ops = ", ".join(f"torch.ops.{name}" for name in self.decomposed)
            lines.append(f"table = torch._decomp.get_decompositions([{ops}])")
        elif self.rewritten:
            from firstbad.engines.rewrites import table_of

            lines.append(f"table = {table_of(self.rewritten)}")
        if lines:
            lines.append(f"program = {export_call(dynamic)}.run_decompositions(table)")
            source = "program"
        return [*lines, f"{target} = torch.onnx.export({source}, dynamo=True{self.settings})"]

    def alternatives(self, guilty_ops: Sequence[str]) -> Iterator[tuple[str, "OnnxExport"]]:
        yield "Turn off the exporter's own optimiser.", OnnxExport(", optimize=False")
        if ops := _decomposable(guilty_ops):
            yield f"Decompose {', '.join(ops)} before the export.", OnnxExport(decomposed=ops)
        for opset in OTHER_OPSETS:
            yield f"Export at opset {opset}.", OnnxExport(f", opset_version={opset}")
        from firstbad.engines.rewrites import REWRITES

        if ops := tuple(name for name in REWRITES if name in guilty_ops or f"{name}_" in guilty_ops):
            yield f"Rewrite {', '.join(ops)} with other operations.", OnnxExport(rewritten=ops)


@dataclass(frozen=True)
class ExportedToOnnxRuntime(TorchBackend):
    name = "onnxruntime"
    title = "The ONNX export"
    packages = ("torch", "onnx", "onnxscript", "onnxruntime")
    last_stage = "optimiser"
    flattens = True
    drops_constants = True
    stateless = True

    session: OnnxRuntime | None = OnnxRuntime()  # None is ONNX's own reference implementation
    export: OnnxExport = OnnxExport()

    def recipe(self, dynamic: bool) -> str:
        lines = ["import onnxruntime", "import torch", "", ""]
        lines += [self.session.loader(), "", ""] if self.session else []
        lines += [f"{helper}\n\n" for helper in self.export.helpers()]
        lines += self.export.lines("compiled", dynamic)
        lines.append(
            "compiled.initialize_inference_session(load)"
            if self.session
            else "compiled = compiled.call_reference"
        )
        return "\n".join(lines)

    def stages(self) -> Sequence[tuple[str, Backend]]:
        return [("exporter", replace(self, session=None)), ("runtime", replace(self, session=UNOPTIMISED))]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        if suspects.stage != "exporter":
            for sentence, session in gentler_sessions(
                lambda each: suspects.mended_by(replace(self, session=each))
            ):
                yield sentence, replace(self, session=session)
        for sentence, export in self.export.alternatives(suspects.lowered):
            if suspects.mended_by(variant := replace(self, export=export)):
                yield sentence, variant


def _decomposable(names: Sequence[str]) -> tuple[str, ...]:
    import torch._decomp

    def has_rule(name: str) -> bool:
        op = getattr(torch.ops.aten, name.removeprefix("aten."), None)
        return bool(op and torch._decomp.get_decompositions([op]))

    return tuple(filter(has_rule, names))


FOR_MODELS = ExportedToOnnxRuntime
