"""Torch-TensorRT's dynamo path."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.export import Export, export_call
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend, Suspects
from firstbad.locate.expected import Expected
from firstbad.locate.narrow import Narrowed
from firstbad.locate.tf32 import UnderTf32

HELPERS = '''import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class NotRun(Exception):
    """Nothing ran on TensorRT, which says nothing about the model."""


def moved(value, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), value)


def compile_for_gpu(model, args, kwargs, dynamic_shapes=None, **settings):
    if not torch.cuda.is_available():
        raise NotRun("Torch-TensorRT needs a GPU, and torch finds none.")
    import torch_tensorrt

    home = next((x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)), "cpu")
    model, (args, kwargs) = copy.deepcopy(model).cuda(), moved((args, kwargs), "cuda")
    program = {export}
    module = torch_tensorrt.dynamo.compile(program, arg_inputs=list(args), kwarg_inputs=kwargs, **settings)
    if not any("_run_on_acc" in name for name, _ in module.named_children()):
        raise NotRun("The whole model fell back to torch, so this says nothing about TensorRT.")
    module.register_forward_pre_hook(lambda _, *inputs: moved(inputs, "cuda"), with_kwargs=True)
    module.register_forward_hook(lambda _, __, output: moved(output, home))
    return module
'''


@dataclass(frozen=True)
class TorchTensorRT(Backend):
    name = "torch-tensorrt"
    title = "Torch-TensorRT"
    packages = ("torch", "torch_tensorrt")
    last_stage = "engine"
    traces_as = Export.traces_as
    flattens = True
    stateless = True

    options: Mapping[str, Any] = field(default_factory=dict)  # for torch_tensorrt.dynamo.compile
    left_to_torch: tuple[str, ...] = ()

    def recipe(self, dynamic: bool) -> str:
        settings = {"min_block_size": 1, **self.options}  # or a small piece of the model would fall back
        if self.left_to_torch:
            settings["torch_executed_ops"] = {
                *settings.get("torch_executed_ops", ()),
                *_overloads(self.left_to_torch),
            }
        text = "".join(f", {name}={_source(value)}" for name, value in settings.items())
        call = f"compiled = compile_for_gpu(model, args, kwargs{', dynamic_shapes' * dynamic}{text})"
        return f"{HELPERS.replace('{export}', export_call(True))}\n\n{call}"

    def warm_up(self) -> None:
        Export().warm_up()

    def yardstick(self, expected: Expected) -> Expected:
        import torch

        precisions = self.options.get("enabled_precisions", ())
        narrow = next((x for x in ("bfloat16", "float16") if getattr(torch, x) in precisions), None)
        return (
            Narrowed(expected.eager, expected.exact, dtype=narrow) if narrow else UnderTf32.around(expected)
        )

    def remarks(self, compiled: Any) -> list[str]:
        engines = [name for name, _ in compiled.named_children() if "_run_on_acc" in name]
        import torch

        graphs = [each.graph for each in compiled.modules() if isinstance(each, torch.fx.GraphModule)]
        ops = (node.target for graph in graphs for node in graph.nodes)
        fell_back = Counter(str(op.overloadpacket) for op in ops if isinstance(op, torch._ops.OpOverload))
        listed = ", ".join(f"{op} ×{count}" for op, count in fell_back.most_common()) or "nothing"
        return [f"TensorRT ran {len(engines)} part{'s' * (len(engines) > 1)}. Left to torch: {listed}."]

    def stages(self) -> Sequence[tuple[str, Backend]]:
        return [("tracing", Export(decompose=False))]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        ops = [name for name in suspects.lowered if _overloads([name])]
        if not ops or not suspects.mended_by(replace(self, left_to_torch=tuple(ops))):
            return
        for name in list(ops):
            fewer = [each for each in ops if each != name]
            if fewer and suspects.mended_by(replace(self, left_to_torch=tuple(fewer))):
                ops = fewer
        yield f"Leave {', '.join(ops)} to torch.", replace(self, left_to_torch=tuple(ops))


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

    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_source, value)))}}}" if value else "set()"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_source, value))}]"
    if isinstance(value, torch._ops.OpOverload):
        return f"torch.ops.{value}"
    if isinstance(value, int | float | str | torch.dtype | None):
        return repr(value)
    raise SetupError(
        f"The setting {value!r} cannot be written into a script. Use plain values and torch's dtypes."
    )


FOR_MODELS = TorchTensorRT
