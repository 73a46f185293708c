"""ONNX Runtime on the CPU, for an .onnx file and for torch's export. The first never imports torch."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from firstbad.backends.export import TorchBackend, export_call
from firstbad.search.contracts import Backend, Suspects

# The names that `disabled_optimizers` takes. ONNX Runtime ignores one that it does not have.
OPTIMISERS = """
    SimplifiedLayerNormFusion LayerNormFusionL1 LayerNormFusionL2 SkipLayerNormFusion EmbedLayerNormFusion
    AttentionFusion GroupQueryAttentionFusion GeluFusionL1 GeluFusionL2 BiasGeluFusion FastGeluFusion
    QuickGeluFusion SwiGluFusion BiasSoftmaxFusion MatMulScaleFusion MatmulTransposeFusion MatMulAddFusion
    MatMulActivationFusion MatMul_BatchNormalization_Fusion GemmActivationFusion GemmSumFusion
    GemmTransposeFusion ConvActivationFusion ConvAddActivationFusion ConvAddFusion ConvMulFusion ConvBNFusion
    Pad_Fusion DivMulFusion NotWhereFusion FuseReluClip ReshapeFusion GatherToSliceFusion
    GatherSliceToSplitFusion SliceConcatToSpaceToDepthFusion CastElimination CastChainElimination
    NoopElimination ExpandElimination UnsqueezeElimination PreShapeNodeElimination EliminateIdentity
    EliminateSlice EliminateDropout ClipQuantRewrite ReluQuantRewrite DoubleQDQPairsRemover
    QDQPropagationTransformer QDQSelectorActionTransformer DynamicQuantizeMatMulFusion
    MatMulIntegerToFloatFusion TransposeOptimizer NchwcTransformer NhwcTransformer
    CommonSubexpressionElimination ConstantSharing ConstantFolding
""".split()  # noqa: SIM905
LEVELS = {
    "ORT_ENABLE_EXTENDED": "Turn off ONNX Runtime's layout optimisations.",
    "ORT_ENABLE_BASIC": "Keep ONNX Runtime to its basic optimisations.",
    "ORT_DISABLE_ALL": "Turn off ONNX Runtime's optimiser.",
}


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    """`model` is the file's path, and `compiled` is a session."""

    name = "onnxruntime"
    title = "ONNX Runtime"
    packages = ("onnx", "onnx_ir", "onnxruntime")
    last_stage = "optimiser"
    stateless = True

    level: str | None = None
    disabled: tuple[str, ...] = ()

    def loader(self) -> str:
        """The source of `load`, which makes a session."""
        lines, arguments = [], 'providers=["CPUExecutionProvider"]'
        if self.level:
            lines.append("options = onnxruntime.SessionOptions()")
            lines.append(
                f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{self.level}"
            )
            arguments = f"options, {arguments}"
        if self.disabled:
            lines.append(f"disabled = {list(self.disabled)}".replace("'", '"'))
            arguments += ", disabled_optimizers=disabled"
        lines.append(f"return onnxruntime.InferenceSession(model, {arguments})")
        return "\n    ".join(["def load(model):", *lines])

    def recipe(self, dynamic: bool) -> str:
        return f"import onnxruntime\n\n\n{self.loader()}\n\n\ncompiled = load(model)"

    def warm_up(self) -> None:
        import onnxruntime  # noqa: F401

    def stages(self) -> Sequence[tuple[str, Backend]]:
        return [("model file", OnnxEvaluator()), ("runtime", UNOPTIMISED)]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        return gentler_sessions(suspects.mended_by)


UNOPTIMISED = OnnxRuntime("ORT_DISABLE_ALL")


class OnnxEvaluator(Backend):
    """ONNX's own reference implementation. It tells a wrong file from a wrong runtime."""

    def recipe(self, dynamic: bool) -> str:
        return "import onnx.reference\n\ncompiled = onnx.reference.ReferenceEvaluator(onnx.load(model))"


def gentler_sessions(mends: Callable[[OnnxRuntime], bool]) -> Iterator[tuple[str, OnnxRuntime]]:
    if not mends(UNOPTIMISED):
        return
    counts = range(1, len(OPTIMISERS) + 1)
    found = bisect_left(
        counts, True, key=lambda count: mends(OnnxRuntime(disabled=tuple(OPTIMISERS[:count])))
    )
    if found < len(OPTIMISERS) and mends(variant := OnnxRuntime(disabled=(OPTIMISERS[found],))):
        yield f"Turn off ONNX Runtime's {OPTIMISERS[found]}.", variant
    yield from (
        (sentence, OnnxRuntime(level)) for level, sentence in LEVELS.items() if mends(OnnxRuntime(level))
    )


FOR_ONNX_FILES = OnnxRuntime


# torch's ONNX exporter, then ONNX Runtime.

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
