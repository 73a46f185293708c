"""ONNX Runtime on the CPU, for an .onnx file and for torch's export. The first never imports torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstbad.backends.export import LEAVES_TORCH, TorchBackend, export_step
from firstbad.search.contracts import Backend, Remedy, Stage, Suspects, Traits
from firstbad.search.fewest import shortest_start, without_spares
from firstbad.search.recipe import Form, Recipe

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
    traits = Traits(stateless=True)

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

    def recipe(self, form: Form) -> Recipe:
        return Recipe("load(model)", imports=["import onnxruntime"], helpers=[self.loader()])

    def needs(self) -> list[str]:
        return ["onnx", "onnx_ir", "onnxruntime"]

    def warm_up(self) -> None:
        import onnxruntime  # noqa: F401

    def stages(self) -> Sequence[Stage]:
        return [("model file", OnnxEvaluator()), ("runtime", UNOPTIMISED), ("optimiser", None)]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        return gentler_sessions(suspects.mended_by)


UNOPTIMISED = OnnxRuntime("ORT_DISABLE_ALL")


class OnnxEvaluator(Backend):
    """ONNX's own reference implementation. It tells a wrong file from a wrong runtime."""

    def recipe(self, form: Form) -> Recipe:
        return Recipe(
            "onnx.reference.ReferenceEvaluator(onnx.load(model))", imports=["import onnx.reference"]
        )


def gentler_sessions(mends: Callable[[OnnxRuntime], bool]) -> Iterator[tuple[str, OnnxRuntime]]:
    if not mends(UNOPTIMISED):
        return

    def mends_without(names: tuple[str, ...]) -> bool:
        return mends(OnnxRuntime(disabled=names))

    if mends_without(tuple(OPTIMISERS)):  # once one fusion is off, another may take the same nodes
        start = shortest_start(OPTIMISERS, mends_without, guess=1)
        names = without_spares(start, start[:-1], mends_without)
        yield f"Turn off ONNX Runtime's {', '.join(names)}.", OnnxRuntime(disabled=names)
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

    def helpers(self) -> list[Any]:
        """The functions that `lines` needs."""
        if not self.rewritten:
            return []
        from firstbad.engines.rewrites import functions_for

        return functions_for(self.rewritten)

    def lines(self, target: str, form: Form) -> list[str]:
        lines, source = [], form.arguments
        if self.decomposed:
            ops = ", ".join(f"torch.ops.{name}" for name in self.decomposed)
            lines.append(f"table = torch._decomp.get_decompositions([{ops}])")
        elif self.rewritten:
            from firstbad.engines.rewrites import table_of

            lines.append(f"table = {table_of(self.rewritten)}")
        if lines:
            lines.append(f"{export_step(form)}.run_decompositions(table)")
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
    traits = LEAVES_TORCH

    session: OnnxRuntime | None = OnnxRuntime()  # None is ONNX's own reference implementation
    export: OnnxExport = OnnxExport()

    def recipe(self, form: Form) -> Recipe:
        steps, helpers = self.export.lines("compiled", form), self.export.helpers()
        if not self.session:
            return Recipe("compiled.call_reference", steps, helpers=helpers, reads=form.names)
        steps.append("compiled.initialize_inference_session(load)")
        imports = ["import onnxruntime", "import torch"]
        return Recipe("compiled", steps, imports, [self.session.loader(), *helpers], form.names)

    def needs(self) -> list[str]:
        return ["torch", "onnx", "onnxscript", "onnxruntime"]

    def stages(self) -> Sequence[Stage]:
        return [
            ("exporter", replace(self, session=None)),
            ("runtime", replace(self, session=UNOPTIMISED)),
            ("optimiser", None),
        ]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        if suspects.stage != "exporter":
            for sentence, session in gentler_sessions(
                lambda each: suspects.mended_by(replace(self, session=each))
            ):
                yield sentence, replace(self, session=session)
        for sentence, export in self.export.alternatives(suspects.lowered):
            if suspects.mended_by(variant := replace(self, export=export)):
                yield sentence, variant


def _decomposable(names: Sequence[str]) -> tuple[str, ...]:
    import torch

    from firstbad.torch_compat import has_decomposition

    def has_rule(name: str) -> bool:
        op = getattr(torch.ops.aten, name.removeprefix("aten."), None)
        return bool(op and has_decomposition(op))

    return tuple(filter(has_rule, names))


FOR_MODELS = ExportedToOnnxRuntime
