"""TensorRT, for an .onnx file and for torch's export. The first never imports torch."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.export import LEAVES_TORCH
from firstbad.backends.onnx_runtime import UNOPTIMISED, ExportedToOnnxRuntime, OnnxExport
from firstbad.errors import SetupError, unknown
from firstbad.judge.expected import Expected, Narrowed, UnderTf32
from firstbad.search.contracts import Backend, Remedy, Stage, Suspects, Traits
from firstbad.search.recipe import Form, Recipe

OPTIONS = {"level": range(6), "weak": (False, True), "fp16": (False, True), "tf32": (False, True)}
PACKAGES = ("tensorrt", "tensorrt_rtx")


@dataclass(frozen=True)
class TensorRT(Backend):
    name = "tensorrt"
    title = "TensorRT"
    traits = Traits(stateless=True)

    options: Mapping[str, Any] = field(default_factory=dict)
    stop_after: str = ""  # "parser" or "builder"
    marked: tuple[str, ...] = ()  # tensors, or modules for a torch model
    precise: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, value in self.options.items():
            allowed = PACKAGES if name == "package" else OPTIONS.get(name)
            if allowed is None:
                raise unknown("option", name, [*OPTIONS, "package"])
            if value not in allowed:
                raise SetupError(f"The option {name!r} is one of {list(allowed)}, not {value!r}.")

    @property
    def package(self) -> str:
        installed = next(filter(importlib.util.find_spec, PACKAGES), "tensorrt_rtx")
        return self.options.get("package", installed)

    @property
    def is_weak(self) -> bool:
        return bool(self.options.get("weak") or self.options.get("fp16"))

    def needs(self) -> list[str]:
        return ["onnx", "onnx_ir", "onnxruntime", self.package, "polygraphy"]

    def check(self) -> None:
        try:
            trt = importlib.import_module(self.package)  # no builder yet: CUDA would not survive the forks
        except (ImportError, OSError) as error:
            raise SetupError(f"{self.package} cannot be imported ({error}). Install it again.") from error
        if self.is_weak and not hasattr(trt.BuilderFlag, "FP16"):
            advice = "Leave out `weak` and `fp16`, and cast the model with --dtype."
            raise SetupError(f"{self.package} {trt.__version__} is strongly typed only. {advice}")

    def yardstick(self, expected: Expected) -> Expected:
        if self.options.get("fp16"):
            return Narrowed.around(expected, dtype="float16")
        return UnderTf32.around(expected)  # an engine may use it whatever the flag says

    def recipe(self, form: Form) -> Recipe:
        imports, model = ["from firstbad.engines.engine import Engine"], "model"
        if self.precise and not self.is_weak:
            imports.insert(0, "from firstbad.engines.edits import with_float32")
            model = f"with_float32(model, {list(self.precise)})"
        return self._building(Recipe(f"Engine({model}", [], imports), list(self.marked), list(self.precise))

    def _building(self, start: Recipe, marked: Any, precise: Any) -> Recipe:
        """The result of `start` is the call that parses the model, yet to be closed."""
        how = {"weak": self.is_weak, "package": self.options.get("package")}
        parsed = f"{start.result}{''.join(f', {name}={x!r}' for name, x in how.items() if x)})"
        settings = {name: x for name, x in self.options.items() if name not in how}
        settings |= {"marked": marked} if self.marked else {}
        settings |= {"precise": precise} if self.precise and self.is_weak else {}
        built = f"{parsed}.build(calls{''.join(f', {name}={x}' for name, x in settings.items())})"
        whole = replace(start, result=built, reads=[*start.reads, "calls"])
        if not self.stop_after:
            return whole
        last = [parsed if self.stop_after == "parser" else built, f'raise NotRun("{self.stop_after}")']
        imports = [*start.imports, "from firstbad.engines.engine import NotRun"]
        return replace(whole, result="None", steps=[*start.steps, *last], imports=imports)

    def without_the_engine(self) -> Backend:
        return UNOPTIMISED

    def stages(self) -> Sequence[Stage]:
        steps = [(stage, replace(self, stop_after=stage)) for stage in ("parser", "builder")]
        return [("exporter", self.without_the_engine()), *steps, ("engine", None)]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        yield from self._in_the_engine(suspects, suspects.values, on_pieces=True)

    def _in_the_engine(
        self, suspects: Suspects, guilty: tuple[str, ...], on_pieces: bool
    ) -> Iterator[Remedy]:
        if suspects.stage in ("exporter", "parser"):
            return
        names = ", ".join(each or "the model" for each in guilty[:3]) + ", …" * (len(guilty) > 3)
        variants = {
            f"Mark the results of {names} as outputs, which keeps them out of a fusion.": replace(
                self, marked=guilty
            ),
            f"Compute {names} in float32.": replace(self, precise=guilty),
        }
        yield from (
            each for each in variants.items() if guilty and (not on_pieces or suspects.mended_by(each[1]))
        )
        for level in (0, 5):
            variant = replace(self, options={**self.options, "level": level})
            if variant != self and suspects.mended_by(variant):
                yield f"Build at optimisation level {level}.", variant


FOR_ONNX_FILES = TensorRT


# torch's ONNX exporter, then TensorRT.


@dataclass(frozen=True)
class ExportedToTensorRT(TensorRT):
    traits = LEAVES_TORCH

    export: OnnxExport = OnnxExport()

    def needs(self) -> list[str]:
        return ["torch", "onnxscript", *super().needs()]

    def warm_up(self) -> None:
        self.without_the_engine().warm_up()

    def without_the_engine(self) -> Backend:
        return ExportedToOnnxRuntime(UNOPTIMISED, self.export)

    def recipe(self, form: Form) -> Recipe:
        imports = ["import torch", "from firstbad.engines.exported import OnTensorRT"]
        if self.marked or self.precise:
            imports.append("from firstbad.engines.edits import compute_in_float32, made_in")
        marked, precise = (
            f"made_in(program.model.graph, {list(each)})" for each in (self.marked, self.precise)
        )
        lines = self.export.lines("program", form)
        if self.precise and not self.is_weak:
            lines.append(f"compute_in_float32(program.model.graph, {precise})")
        start = Recipe("OnTensorRT(program", lines, imports, self.export.helpers(), form.names)
        return self._building(start, marked, precise)

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        for sentence, export in self.export.alternatives(suspects.lowered):
            if suspects.mended_by(variant := replace(self, export=export)):
                yield sentence, variant
        yield from self._in_the_engine(suspects, suspects.modules, on_pieces=False)


FOR_MODELS = ExportedToTensorRT
