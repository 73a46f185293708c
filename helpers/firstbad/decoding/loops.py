"""The loops that decode for the user: transformers' own `generate`, or a plain one for a model without it."""

import copy
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.torch_graphs.problem import Call

Loop = Callable[..., Any]  # (model, *args, **kwargs)
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


def accepted_by(model: torch.nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def can_generate(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def by_keyword(model: torch.nn.Module, call: Call) -> dict[str, Any]:
    return dict(zip(accepted_by(model), call.args, strict=False)) | call.kwargs


def token_argument(model: Any) -> str:
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return "decoder_input_ids"
    return "input_ids" if "input_ids" in accepted_by(model) else accepted_by(model)[0]


def with_a_start_token(model: Any, call: Call) -> Call:
    """`generate` starts a decoder by itself, so people leave its input out. A plain forward pass needs it."""
    inputs = by_keyword(model, call)
    if token_argument(model) != "decoder_input_ids" or "decoder_input_ids" in inputs:
        return call
    first = next(iter(call.tensors().values()))
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return Call((), inputs | {"decoder_input_ids": first.new_full((len(first), 1), start, dtype=torch.long)})


def padded_on_the_left(model: torch.nn.Module, call: Call) -> Call:
    """The call itself, unless some row ends in padding, after which no model can go on."""
    inputs, name = by_keyword(model, call), token_argument(model)
    mask = inputs.get("attention_mask") if name != "decoder_input_ids" else None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask[:, -1].all():
        return call
    order = mask.long().argsort(dim=1, stable=True)
    moved = {key: x.gather(1, order) for key, x in inputs.items() if getattr(x, "shape", None) == mask.shape}
    return Call((), inputs | moved)


@dataclass(frozen=True)
class Generate:
    cache: str | None  # None is no cache at all
    steps: int

    def setting(self, model: Any) -> str:
        """The code that chooses the cache. It is run here, and shown as the workaround."""
        if self.cache is None:
            return "model.generation_config.use_cache = False"
        # Before transformers 4.56, the static cache of a model with sliding windows has a name of its own.
        static = "hybrid" if getattr(model.config, "cache_implementation", None) == "hybrid" else "static"
        kind = json.dumps(static) if self.cache == "static" else None
        return f"model.generation_config.cache_implementation = {kind}"

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        model.generation_config = config = copy.deepcopy(model.generation_config)
        config.use_cache = config.disable_compile = True
        config.eos_token_id = None
        exec(self.setting(model), {"model": model})
        special = [x for name, x in vars(model.config).items() if "token_i" in name and isinstance(x, int)]

        def any_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            # A model's own choices often repeat, and a repeated token hides a mixed-up cache.
            scores = torch.rand_like(scores)
            scores[:, [each for each in special if 0 <= each < scores.shape[1]]] = 0
            return scores

        from transformers import LogitsProcessorList

        inputs = by_keyword(model, Call(args, kwargs)) | {"use_cache": config.use_cache}
        plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        model.generate(
            **inputs,
            **plain,
            max_new_tokens=self.steps + 1,
            logits_processor=LogitsProcessorList([any_token]),
        )


@dataclass(frozen=True)
class HandOnTheCache:
    """For a model that returns its cache, to be given back with the next token."""

    steps: int

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        accepted, tokens = accepted_by(model), token_argument(model)
        inputs = by_keyword(model, Call(args, kwargs))
        if "use_cache" in accepted:
            inputs["use_cache"] = True
        name = next((each for each in CACHE_ARGUMENTS if each in accepted), None)
        if name is None:
            raise SetupError(
                "The model has no `generate`, and its forward takes no `past_key_values`. "
                'In Python, give your own loop: diagnose(model, inputs, backend="decode", loop=...).'
            )
        prompt, mask = inputs[tokens], inputs.get("attention_mask")
        for _ in range(self.steps + 1):
            if mask is not None:
                positions = positions_of(model, mask)
                inputs |= {
                    "attention_mask": mask,
                    **{k: x[:, -inputs[tokens].shape[1] :] for k, x in positions.items()},
                }
                mask = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)
            output = model(**inputs)
            fields = output if isinstance(output, dict) else getattr(output, "__dict__", {})
            returned = next((fields[each] for each in CACHE_ARGUMENTS if each in fields), None)
            inputs[name] = output[1] if returned is None else returned
            inputs[tokens] = torch.randint_like(prompt[:, :1], int(prompt.max()) + 1)


def positions_of(model: torch.nn.Module, mask: torch.Tensor) -> dict[str, torch.Tensor]:
    if mask.all() or "position_ids" not in accepted_by(model):
        return {}
    return {"position_ids": (mask.long().cumsum(dim=1) - 1).clamp(min=0)}
