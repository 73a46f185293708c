"""repro.py for a transformers model: its architecture with seeded weights, and nothing else of the user's."""

import inspect
import pprint
import re
from collections.abc import Iterator
from typing import Any

import torch

from firstbad.decoding.loops import Generate, by_keyword
from firstbad.locate.repro import confirm
from firstbad.locate.scripts import fill
from firstbad.locate.shareable import is_plain
from firstbad.locate.trial import Trial
from firstbad.records import Repro
from firstbad.torch_graphs.problem import Call

PRIVATE = re.compile(
    r"_.*|model_type|architectures|transformers_version|id2label|label2id|(torch_)?dtype"
    r"|finetuning_task|prefix|task_specific_params|tokenizer_class"
)
MOST_PARAMETERS = 2e9
TOLERANCE = (2e-4, 2e-4, 0)  # the script runs in float32 on a CPU


def write_repro(model: Any, loop: Generate, call: Call, trial: Trial, guilty: str) -> Repro | None:
    inputs = by_keyword(model, call)
    if not type(model).__module__.startswith("transformers.models.") or model.config.is_encoder_decoder:
        return None
    mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    layers = 1 + next((int(part) for part in guilty.split(".") if part.isdigit()), -1)
    names = [type(model).__name__, type(model.config).__name__]
    for config in _configs(model, layers):
        script = fill(
            "decode.jinja",
            f"{names[0]} {'crashes' if trial.failure else 'gives wrong logits'} with a {loop.cache} cache.",
            trial,
            [TOLERANCE],
            ["import torch", f"from transformers import {', '.join(sorted(names))}"],
            model=names[0],
            config=names[1],
            settings=pprint.pformat(config, indent=4, sort_dicts=False, width=100)[1:-1],
            setting=loop.setting(model),
            padding=(mask == 0).sum(dim=1).tolist(),
            length=mask.shape[1],
            steps=loop.steps,
            values_file=None,
            any_dtype=False,
        )
        if (repro := confirm(script, trial)).confirmed:
            return repro
    return None


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    """Without its paths, labels and prompts."""
    return {
        key: _architecture(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not PRIVATE.fullmatch(str(key)) and (not isinstance(value, str) or value.isidentifier())
    }


def _configs(model: Any, layers: int) -> Iterator[dict[str, Any]]:
    """With the layers up to the guilty one, and then with all."""
    known = {*inspect.signature(type(model.config)).parameters, *model.config.attribute_map.values()}
    config = {
        key: value
        for key, value in _architecture(model.config.to_diff_dict()).items()
        if key in known or key.startswith("rope") or (isinstance(value, int | None) and is_plain(value))
    }
    config["attn_implementation"] = model.config._attn_implementation
    name = model.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if 0 < layers < config.get(name, 0):
        each_layers = {key: x[:layers] for key, x in config.items() if "layer" in key and isinstance(x, list)}
        yield config | each_layers | {name: layers}
    if model.num_parameters() < MOST_PARAMETERS:
        yield config
