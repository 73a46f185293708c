"""The model in a narrower dtype, with some modules kept in float32."""

import json
from dataclasses import dataclass

from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, Narrowed
from firstbad.search.contracts import Backend, Traits
from firstbad.search.recipe import Form, Recipe

IMPORTS = ["import torch", "from torch.utils._pytree import tree_map_only"]


@dataclass(frozen=True)
class Eager(Backend):
    name = "eager"
    title = "The narrower dtype"
    traits = Traits(sets_dtype=True, can_train=True)

    dtype: str = ""
    keep: tuple[str, ...] = ()
    results_stay_wide: bool = False
    inputs_stay_wide: bool = False

    def check(self) -> None:
        if self.dtype not in ("float16", "bfloat16", "float32"):
            raise SetupError("The backend 'eager' tries a narrower dtype. Give --dtype float16 or bfloat16.")

    def recipe(self, form: Form) -> Recipe:
        from firstbad.backends.snippets import cast, cast_inputs, cast_results, cast_where_needed, narrow

        dtype = f"torch.{self.dtype}"
        steps = [] if self.inputs_stay_wide else [f"cast_inputs(model, {dtype})"]
        if not (self.keep or self.results_stay_wide):
            return Recipe(f"model.to({dtype})", steps, IMPORTS, [cast, cast_inputs])
        handing_on = cast_where_needed if self.results_stay_wide else cast_results
        keep = json.dumps(self.keep, ensure_ascii=False, indent=4 if len(self.keep) > 1 else None)
        steps = [f"keep = {keep}", *steps, f"narrow(model, {dtype}, keep)"]
        steps.append(f"{handing_on.__name__}(model, {dtype}, keep)")
        return Recipe("model", steps, IMPORTS, [cast, cast_inputs, narrow, handing_on])

    def yardstick(self, expected: Expected) -> Expected:
        return Narrowed.around(expected, dtype=self.dtype)


FOR_MODELS = Eager
