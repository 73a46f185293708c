"""`--backend decode`: try each cache, then write a repro and find a way round."""

import inspect
import pprint
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from firstbad.backends.decode import CACHES, Decode
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.outcomes import Verdict
from firstbad.pipeline.verdict import Method
from firstbad.records import Repro, Workaround
from firstbad.search.repro import confirm, fill
from firstbad.search.stand_ins import is_plain
from firstbad.subjects.decoding.first_bad import Decoding, Result
from firstbad.subjects.decoding.loops import (
    Generate,
    HandOnTheCache,
    Loop,
    by_keyword,
    can_generate,
    padded_on_the_left,
)
from firstbad.subjects.torch.model import TorchModel
from firstbad.subjects.torch.problem import Call
from firstbad.workers import Died, tell

MOVED = "A row ended in padding, so the padding was moved to the left. Decode with padding_side='left'."


@dataclass(frozen=True)
class _Pasted(Generate):
    """The loop, set up by the very text that the user is given."""

    def setting(self, model: Any) -> str:
        return f"{super().setting(model)}\ncompiled = model.generate"


class CachedDecoding(Method):
    model: TorchModel
    has_repros = False  # only a model of transformers has one

    def judge(self) -> Diagnosis:
        """The trial that judges a loop also locates its fault."""
        request, backend, module = self.request, self.runner.backend, self.model.model
        assert isinstance(backend, Decode)
        given = list({id(each): each for each in self.model.calls}.values())
        calls = given if backend.loop else [padded_on_the_left(module, each) for each in given]
        is_ours = str(request.model).startswith("hf:") and not (
            request.inputs or request.args or request.kwargs
        )
        notes = [MOVED] * any(a is not b and not is_ours for a, b in zip(calls, given, strict=True))
        tried: list[tuple[Loop, Call, Result]] = []
        for call, loop in product(calls, _loops(backend, module)):
            if (result := self._attempt(loop, call)).trial.outcome == "other":
                notes.append(f"The model cannot decode {_how(loop)}: {result.trial.detail}")
                continue
            tried.append((loop, call, result))
            if result.trial.outcome != "clean":
                self.model.check_repeats()
                del tried[:-1]
                break
        if not tried:
            raise SetupError(notes[-1])
        self.loop, self.call, self.result = _, _, result = tried[-1]
        self.verdict, self.is_settled = replace(result.trial, call=0), not can_generate(module)
        found = self.in_words(f"Decoding {' and '.join(dict.fromkeys(_how(each) for each, *_ in tried))}")
        covered = (
            found.notes[-1:] if found.outcome == "clean" else []
        )  # the rest is about a plain forward pass
        notes += [*filter(None, [result.note]), *covered]
        return replace(found, culprits=list(filter(None, [result.culprit])), rows=result.rows, notes=notes)

    def _attempt(self, loop: Loop, call: Call) -> Result:
        tell(f"decoding {_how(loop)}")
        result = self.runner.attempt(Decoding(loop, self.model.model, call).result)
        return Result(Verdict.of_death(result), []) if isinstance(result, Died) else result

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        if not (isinstance(self.loop, Generate) and (culprit := self.result.culprit)):
            return None
        tell("writing the repro")
        return write_repro(self.model.model, self.loop, self.call, self.result.trial, culprit.module or "")

    def remedy(self, found: Diagnosis) -> Diagnosis:
        module, call = self.model.model, padded_on_the_left(self.model.model, self.call)
        steps = getattr(self.loop, "steps", None) or 1 + max((each["step"] for each in found.rows), default=0)
        for other in (_Pasted(x, steps) for x in (*CACHES, None) if Generate(x, steps) != self.loop):
            if (proof := self._attempt(other, call).trial).outcome == "clean":
                sentence = f"Use generate {_how(other)}."
                return replace(
                    found, workaround=Workaround(other.setting(module), True, sentence, proof.error)
                )
        return found


def _loops(backend: Decode, model: torch.nn.Module) -> list[Loop]:
    if backend.loop:
        return [backend.loop]
    if can_generate(model):
        return [Generate(cache, backend.steps) for cache in ([backend.cache] if backend.cache else CACHES)]
    if backend.cache == "static":
        raise SetupError("Only a model with `generate` can be given a static cache. Leave out --cache.")
    return [HandOnTheCache(backend.steps)]


def _how(loop: Loop) -> str:
    if isinstance(loop, Generate):
        return f"with a {loop.cache} cache" if loop.cache else "with no cache"
    return "with the model's own cache" if isinstance(loop, HandOnTheCache) else "with your loop"


# repro.py for a transformers model: its architecture with seeded weights, and nothing else of the user's.

PRIVATE = re.compile(
    r"_.*|model_type|architectures|transformers_version|id2label|label2id|(torch_)?dtype"
    r"|finetuning_task|prefix|task_specific_params|tokenizer_class"
)
MOST_PARAMETERS = 2e9
TOLERANCE = (2e-4, 2e-4, 0)  # the script runs in float32 on a CPU


def write_repro(model: Any, loop: Generate, call: Call, trial: Verdict, guilty: str) -> Repro | None:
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
