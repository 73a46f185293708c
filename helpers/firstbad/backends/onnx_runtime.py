"""ONNX Runtime on the CPU, given an .onnx file. Never imports torch."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from firstbad.locate.backend import Backend, Suspects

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
