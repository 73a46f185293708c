"""A model that an export refuses for the class of what it returns."""

from dataclasses import dataclass

import torch
import transformers
from torch import nn

import firstbad


@dataclass(slots=True)
class Rest:
    parts: list


@dataclass
class Scores:
    best: torch.Tensor
    rest: Rest


class Scorer(nn.Module):
    def forward(self, x):
        return {"scores": Scores(x.max(), Rest([x.sin(), 3]))}


def test_a_dataclass_is_named_and_the_workaround_returns_its_tensors():
    model, args = Scorer(), (torch.randn(2, 4),)
    diagnosis = firstbad.diagnose(model, args, backend="export")
    (culprit,) = diagnosis.culprits
    assert (diagnosis.outcome, culprit.ops) == ("crash", [])
    assert (
        culprit.code.startswith('return {"scores"') and "['scores'] is of the class Scores" in culprit.detail
    )
    assert isinstance(model(*args)["scores"], Scores) and diagnosis.workaround.verified
    exec(diagnosis.workaround.text, names := {"model": model, "args": args, "kwargs": {}})
    torch.testing.assert_close(names["compiled"](*args), [args[0].max(), args[0].sin()])


def test_a_decoder_is_told_to_return_no_cache():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    diagnosis = firstbad.diagnose(model, (torch.tensor([[1, 2, 3]]),), backend="export")
    assert diagnosis.workaround.verified and "use_cache = False" in diagnosis.workaround.text
    assert model.config.use_cache


def test_a_fault_behind_the_refusal_is_told_and_no_workaround_is_claimed():
    def scores(x):
        return Scores(x + torch.compiler.is_exporting(), Rest([]))

    diagnosis = firstbad.diagnose(scores, (torch.randn(2, 4),), backend="export")
    assert diagnosis.culprits[0].code.startswith("return Scores(") and not diagnosis.workaround
    assert "still failed (output[0] is off by 1" in diagnosis.notes[-1]
