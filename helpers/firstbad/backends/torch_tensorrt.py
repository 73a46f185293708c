"""Torch-TensorRT's dynamo path."""

import inspect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.export import LEAVES_TORCH, Export, export_step
from firstbad.errors import SetupError, unknown
from firstbad.judge.expected import Expected, Narrowed, UnderTf32
from firstbad.search.contracts import Backend, Remedy, Stage, Suspects
from firstbad.search.recipe import Form, Recipe

DTYPE_OPTIONS = ("enabled_precisions", "autocast_low_precision_type")
SHORT_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}  # Torch-TensorRT's own
NARROW = ("bfloat16", "float16")


@dataclass(frozen=True)
class TorchTensorRT(Backend):
    name = "torch-tensorrt"
    title = "Torch-TensorRT"
    traits = LEAVES_TORCH

    options: Mapping[str, Any] = field(default_factory=dict)  # for torch_tensorrt.dynamo.compile
    left_to_torch: tuple[str, ...] = ()

    def recipe(self, form: Form) -> Recipe:
        settings = {"min_block_size": 1, **self._settings}  # or a small piece of the model would fall back
        if self.left_to_torch:
            settings["torch_executed_ops"] = {
                *settings.get("torch_executed_ops", ()),
                *_overloads(self.left_to_torch),
            }
        text = "".join(f", {name}={_source(value)}" for name, value in settings.items())
        imports = ["import torch", "from firstbad.engines.dynamo import compile_for_gpu"]
        calls = ["calls"] if form.is_dynamic else []
        call = f"compile_for_gpu({', '.join(['program', *calls])}{text})"
        return Recipe(call, [export_step(form)], imports, reads=[*form.names, *calls])

    def needs(self) -> list[str]:
        return ["torch", "torch_tensorrt"]

    @property
    def _settings(self) -> dict[str, Any]:
        """The options, with torch's dtypes for their names as a shell gives them."""
        if odd := [name for name in self.options if not name.isidentifier()]:
            raise SetupError(f"{odd[0]!r} is not the name of a setting of Torch-TensorRT.")
        settings = dict(self.options)
        for name in filter(settings.get, DTYPE_OPTIONS):
            given = settings[name].split(",") if isinstance(settings[name], str) else settings[name]
            dtypes = set(map(_dtype, given if isinstance(given, Collection) else [given]))
            settings[name] = dtypes if name == "enabled_precisions" else dtypes.pop()
        return settings

    def warm_up(self) -> None:
        Export().warm_up()

    def yardstick(self, expected: Expected) -> Expected:
        settings, dtypes = self._settings, []
        if settings.get("enable_autocast"):  # with no type named, it casts nothing
            dtypes = [settings.get("autocast_low_precision_type")]
        elif "enabled_precisions" in settings and not self._ignored():
            dtypes = settings["enabled_precisions"]
        narrow = next((name for name in NARROW if _dtype(name) in dtypes), None)
        return Narrowed.around(expected, dtype=narrow) if narrow else UnderTf32.around(expected)

    def _ignored(self) -> bool:
        """Has this release dropped `enabled_precisions`? It then takes the keyword in silence."""
        try:
            import torch_tensorrt
        except Exception:
            return True  # the build will say why
        return "enabled_precisions" not in inspect.signature(torch_tensorrt.dynamo.compile).parameters

    def remarks(self, compiled: Any) -> list[str]:
        import torch

        from firstbad.engines.dynamo import engines_in
        from firstbad.torch_compat import OpOverload

        engines = len(engines_in(compiled))
        graphs = [each.graph for each in compiled.modules() if isinstance(each, torch.fx.GraphModule)]
        ops = (node.target for graph in graphs for node in graph.nodes)
        fell_back = Counter(str(op.overloadpacket) for op in ops if isinstance(op, OpOverload))
        listed = ", ".join(f"{op} ×{count}" for op, count in fell_back.most_common()) or "nothing"
        remarks = [f"TensorRT ran {engines} {'part' if engines == 1 else 'parts'}. Left to torch: {listed}."]
        if "enabled_precisions" in self.options and self._ignored():
            remarks.append("This release ignores enabled_precisions, so the model's own dtypes were judged.")
        return remarks

    def stages(self) -> Sequence[Stage]:
        return [("tracing", Export(decompose=False)), ("engine", None)]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        ops = [name for name in suspects.lowered if _overloads([name])]
        if not ops or not suspects.mended_by(replace(self, left_to_torch=tuple(ops))):
            return
        for name in list(ops):
            fewer = [each for each in ops if each != name]
            if fewer and suspects.mended_by(replace(self, left_to_torch=tuple(fewer))):
                ops = fewer
        yield f"Leave {', '.join(ops)} to torch.", replace(self, left_to_torch=tuple(ops))


def _dtype(given: Any) -> Any:
    import torch

    name = str(given).strip().rpartition(".")[2]
    name = SHORT_NAMES.get(name, name)
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise unknown("dtype", name, ["float32", *NARROW])
    return dtype


def _overloads(names: Sequence[str]) -> list[Any]:
    """Attention is one of several kernels by the time that Torch-TensorRT sees it."""
    if "aten.scaled_dot_product_attention" in names:
        names = [
            *names,
            *(f"aten._scaled_dot_product_{each}_attention" for each in ("flash", "efficient", "cudnn")),
        ]
    import torch

    packets = [getattr(torch.ops.aten, name.removeprefix("aten."), None) for name in names]
    ops = [getattr(each, name) for each in packets if each is not None for name in each.overloads()]
    return [
        op for op in ops if "Tensor" in str(op._schema) and not any(x.is_out for x in op._schema.arguments)
    ]


def _source(value: Any) -> str:
    import torch

    from firstbad.torch_compat import OpOverload

    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_source, value)))}}}" if value else "set()"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, OpOverload):
        return f"torch.ops.{value}"
    if isinstance(value, int | float | str | torch.dtype | None):
        return repr(value)
    raise SetupError(
        f"The setting {value!r} cannot be written into a script. Use plain values and torch's dtypes."
    )


FOR_MODELS = TorchTensorRT
