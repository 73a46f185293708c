"""torch's ONNX exporter, then ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firstbad.backends.export import export_call
from firstbad.backends.onnx_runtime import UNOPTIMISED, OnnxRuntime, gentler_sessions
from firstbad.backends.warm import TorchBackend
from firstbad.locate.backend import Backend, Suspects

OTHER_OPSETS = (23, 18)


@dataclass(frozen=True)
class ExportedToOnnxRuntime(TorchBackend):
    name = "onnxruntime"
    title = "The ONNX export"
    packages = ("torch", "onnx", "onnxscript", "onnxruntime")
    last_stage = "optimiser"
    flattens = True
    stateless = True

    session: OnnxRuntime | None = OnnxRuntime()  # None is ONNX's own reference implementation
    settings: str = ""
    decomposed: tuple[str, ...] = ()

    def recipe(self, dynamic: bool) -> str:
        lines = ["import onnxruntime", "import torch", "", ""]
        lines += [self.session.loader(), "", ""] if self.session else []
        source = f"model, args, kwargs=kwargs{', dynamic_shapes=dynamic_shapes' * dynamic}"
        if self.decomposed:
            ops = ", ".join(f"torch.ops.{name}" for name in self.decomposed)
            lines.append(f"table = torch._decomp.get_decompositions([{ops}])")
            lines.append(f"program = {export_call(dynamic)}.run_decompositions(table)")
            source = "program"
        lines.append(f"compiled = torch.onnx.export({source}, dynamo=True{self.settings})")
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
        variants = {"Turn off the exporter's own optimiser.": replace(self, settings=", optimize=False")}
        if ops := _decomposable(suspects.lowered):
            variants[f"Decompose {', '.join(ops)} before the export."] = replace(self, decomposed=ops)
        for opset in OTHER_OPSETS:
            variants[f"Export at opset {opset}."] = replace(self, settings=f", opset_version={opset}")
        yield from (
            (sentence, variant) for sentence, variant in variants.items() if suspects.mended_by(variant)
        )


def _decomposable(names: Sequence[str]) -> tuple[str, ...]:
    import torch._decomp

    def has_rule(name: str) -> bool:
        op = getattr(torch.ops.aten, name.removeprefix("aten."), None)
        return bool(op and torch._decomp.get_decompositions([op]))

    return tuple(filter(has_rule, names))
