"""`--backend eager`: a narrow dtype against the original."""

import sys

import pytest
import torch
from conftest import results
from hosts import Apply, Host, blamed, inputs, run_repro
from torch import nn

from firstbad import diagnose


def norm_that_overflows(x):
    x = x * 1000
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def clamped_overflow(x):
    return (x * 2e5).clamp(-6e4, 6e4 if x.dtype == torch.float16 else 1e9).clamp(min=0) / 1e5


def norm_that_underflows(x):
    x = x * 1e-4
    return x / (x.square().sum(-1, keepdim=True) + 1e-12).sqrt()


def variance_that_cancels(x):
    x = x + 12
    return x.square().mean(-1, keepdim=True) - x.mean(-1, keepdim=True).square() + x - 12


def far_positions(x):
    return x + torch.cos((torch.arange(8, dtype=x.dtype) + 300) * 1.7)


def harmless_overflow(x):
    return 1 / (1 + torch.exp(-40 * x))


def mask_fill(x):
    return (x + (torch.arange(8) > 5).to(x.dtype) * -1e9).softmax(-1)


def proof(model, args, workaround):
    expected, names = model(*args), {"model": model}
    exec(workaround.text, names)
    return (names["compiled"](*args) - expected).abs().max() / expected.abs().max()


@pytest.mark.parametrize(
    ("fault", "dtype", "op"),
    [
        (norm_that_overflows, "float16", "aten.square"),
        (clamped_overflow, "float16", "aten.mul"),
        (norm_that_underflows, "float16", "aten.square"),
        (variance_that_cancels, "bfloat16", "aten.sub"),
        (far_positions, "bfloat16", "aten.cos"),
    ],
)
def test_the_first_loss_is_named_past_harmless_ones_and_its_module_is_kept(fault, dtype, op, tmp_path):
    model = Host(a=mask_fill, b=harmless_overflow, c=Apply(fault))
    model.blocks["c"].last.weight.data *= 4
    diagnosis = diagnose(model, inputs(), backend="eager", dtype=dtype)
    assert (diagnosis.outcome, blamed(diagnosis)) == ("wrong", [("blocks.c.middle", [op])])
    assert diagnosis.workaround.summary == "Keep blocks.c.middle in float32."
    assert model.blocks["a"].first.weight.dtype == torch.float32
    assert proof(model, inputs(), diagnosis.workaround) < 0.05
    diagnosis.save(tmp_path)
    assert diagnosis.repro.confirmed and run_repro(tmp_path) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_and_harmless_infinities_are_clean(dtype):
    diagnosis = diagnose(Host(a=mask_fill, b=harmless_overflow), inputs(), backend="eager", dtype=dtype)
    assert (diagnosis.outcome, diagnosis.full_builds) == ("clean", 1)


def test_a_near_tie_is_no_loss():
    scores = torch.tensor([[1.0, 1.001], [2.0, 1.0], [0.0, 3.0]])
    diagnosis = diagnose(lambda x: x.argmax(-1), (scores,), backend="eager", dtype="bfloat16")
    assert diagnosis.outcome == "clean" and "near tie" in diagnosis.summary


def test_a_loss_that_two_modules_share():
    model = nn.Sequential(Host(), Apply(lambda x: x + 3000), Apply(lambda x: x - 3000), nn.Linear(8, 2))
    diagnosis = diagnose(model, inputs(), backend="eager", dtype="float16")
    assert diagnosis.outcome == "wrong" and "1" in diagnosis.workaround.summary
    assert "module 0" not in diagnosis.workaround.summary
    assert proof(model, inputs(), diagnosis.workaround) < 0.01


def test_a_crash_in_the_narrow_dtype():
    model = Host(b=Apply(lambda x: x.masked_fill(x > 0.5, -1e9).softmax(-1)))
    diagnosis = diagnose(model, inputs(), backend="eager", dtype="float16")
    assert (diagnosis.outcome, blamed(diagnosis)) == ("crash", [("blocks.b.middle", ["aten.masked_fill"])])
    assert diagnosis.workaround.verified and diagnosis.repro.confirmed


@pytest.mark.slow
def test_its_diagnosis_becomes_an_investigation(firstbad, tmp_path):
    diagnose(Host(c=Apply(norm_that_overflows)), inputs(), backend="eager", dtype="float16").save(
        tmp_path / "found"
    )
    firstbad("new", "found", "overflow")
    firstbad("run", "overflow", "--env", sys.executable, "--out", "out")
    run = results(tmp_path / "out")["overflow"]
    assert (run["outcome"], "cast_inputs" in (tmp_path / "notebooks/overflow.ipynb").read_text()) == (
        "wrong",
        False,
    )


def test_it_needs_a_dtype():
    diagnosis = diagnose(Host(), inputs(), backend="eager")
    assert diagnosis.outcome == "error" and "--dtype" in diagnosis.summary
