"""A model that an export refuses for its Python: a class that it takes or returns, or a branch."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from hosts import Apply, Host, blamed, inputs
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


@dataclass
class Batch:
    x: torch.Tensor


class Request:
    def __init__(self, x):
        self.batch, self.scale = Batch(x), 2


@pytest.mark.parametrize("has_forks", [True, False])
@pytest.mark.parametrize(
    ("model", "given"),
    [(lambda batch: batch.x.softmax(-1), Batch), (lambda asked: asked.batch.x * asked.scale, Request)],
)
def test_an_input_of_an_unknown_class_is_named_and_registered(model, given, has_forks, monkeypatch):
    if not has_forks:
        monkeypatch.setenv("FIRSTBAD_START_METHOD", "spawn")
    found = firstbad.diagnose(Apply(model), (given(torch.rand(2, 8)),), backend="export", progress=False)
    assert (found.outcome, blamed(found)) == ("crash", [("", [])])
    assert f"args[0] is of the class {given.__name__}" in found.culprits[0].detail
    assert found.workaround.verified and given not in torch.utils._pytree.SUPPORTED_NODES


class Keeping(torch.nn.Module):
    def __init__(self, selects):
        super().__init__()
        self.selects = selects

    def forward(self, x):
        kept = x[x > 0] if self.selects else x
        if kept.numel() == 0:
            return x
        return x * kept.sum()


def test_a_branch_on_a_size_is_the_culprit_in_the_module_that_raises():
    model = Host(a=Keeping(selects=False), c=Keeping(selects=True))
    found = firstbad.diagnose(model, inputs(), backend="export", progress=False)
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.c.middle", [])])
    assert found.culprits[0].code == "if kept.numel() == 0:" and "torch._check" in found.notes[-1]
