"""The model in a narrower dtype, with some modules kept in float32."""

import json
from dataclasses import dataclass, replace

from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, Narrowed
from firstbad.search.contracts import Backend

CASTING = """import torch
from torch.utils._pytree import tree_map_only


def cast(value, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def cast_inputs(module, dtype):
    module.register_forward_pre_hook(lambda _, *inputs: cast(inputs, dtype), with_kwargs=True)
"""
KEEPING = """

def narrow(model, dtype, keep):
    kept = [model.get_submodule(name) for name in keep]
    wide = {{module for top in kept for module in top.modules()}}
    copies = {{}}  # a tied weight stays tied, unless only one of its owners is kept
    for module in model.modules():
        own = torch.float32 if module in wide else dtype
        for name, weight in list(module.named_parameters(recurse=False)):
            if (weight, own) not in copies:
                copies[weight, own] = torch.nn.Parameter(cast(weight.data, own), weight.requires_grad)
            setattr(module, name, copies[weight, own])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, cast(buffer, own))
    for module in kept:
        cast_inputs(module, torch.float32)
{handing_on}
    return model
"""
CAST_BACK = """        module.register_forward_hook(lambda _, __, output: cast(output, dtype))"""
STAY_WIDE = """    # Their results stay in float32, up to the next layer that needs its weights' own dtype.
    for module in set(model.modules()) - wide:
        is_built_in = type(module).__module__.startswith("torch.nn")
        if any(is_built_in or weight.ndim > 1 for weight in module.parameters(recurse=False)):
            cast_inputs(module, dtype)"""


@dataclass(frozen=True)
class Eager(Backend):
    name = "eager"
    title = "The narrower dtype"
    method = "precision"
    sets_dtype = True

    dtype: str = "float16"
    keep: tuple[str, ...] = ()
    results_stay_wide: bool = False
    inputs_stay_wide: bool = False

    def recipe(self, dynamic: bool) -> str:
        dtype = f"torch.{self.dtype}"
        inputs = f"cast_inputs(model, {dtype})\n" * (not self.inputs_stay_wide)
        if not (self.keep or self.results_stay_wide):
            return f"{CASTING}\n\n{inputs}compiled = model.to({dtype})"
        helpers = CASTING + KEEPING.format(handing_on=STAY_WIDE if self.results_stay_wide else CAST_BACK)
        keep = json.dumps(self.keep, ensure_ascii=False, indent=4 if len(self.keep) > 1 else None)
        return f"{helpers}\n\nkeep = {keep}\n{inputs}compiled = narrow(model, {dtype}, keep)"

    def in_dtype(self, dtype: str | None) -> Backend:
        if dtype not in ("float16", "bfloat16", "float32"):
            raise SetupError("The backend 'eager' tries a narrower dtype. Give --dtype float16 or bfloat16.")
        return replace(self, dtype=dtype)

    def yardstick(self, expected: Expected) -> Expected:
        return Narrowed.around(expected, dtype=self.dtype)


FOR_MODELS = Eager
