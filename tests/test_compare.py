import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from firstbad import Reference
from firstbad.errors import SetupError
from firstbad.judge.outcomes import Failure
from firstbad.records import Run
from firstbad.subjects.torch.shadow import Shadow

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def outcome(trusted, candidate, *args):
    return Reference(trusted, *args).judge(candidate).outcome


def matrices(dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(24, 24, generator=generator).to(dtype) for _ in range(3)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(5))
def test_another_order_of_operations_is_rounding_and_another_scale_is_not(dtype, seed):
    def trusted(a, b, c):
        return (a @ b) @ c

    assert outcome(trusted, lambda a, b, c: a @ (b @ c), *matrices(dtype, seed)) == "clean"
    scale = {torch.float32: 1.0001, torch.float16: 1.01, torch.bfloat16: 1.08}[dtype]
    assert outcome(trusted, lambda a, b, c: (a @ b) @ c * scale, *matrices(dtype, seed)) == "wrong"


def changed(x, value):
    x = x.clone()
    x.view(-1)[7] = value
    return x


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: changed(x, x.view(-1)[7] + 1e-3),
        lambda x: changed(x, float("nan")),
        lambda x: changed(x, float("inf")),
        lambda x: x.double(),
        lambda x: x[None],
        lambda x: (x, x),
        lambda x: None,
    ],
)
def test_one_element_a_dtype_a_shape_or_a_structure_is_enough(fault):
    assert outcome(torch.tanh, lambda x: fault(x.tanh()), torch.randn(300, 300)) == "wrong"


def test_mask_fills_do_not_excuse_an_error_beside_them():
    mask = torch.full((24, 24), -1e9).triu(1)
    a = matrices(torch.float32)[0]
    assert outcome(lambda x: x + mask, lambda x: x * 1.01 + mask, a) == "wrong"
    assert outcome(lambda x: x / 3 + mask, lambda x: x * (1 / 3) + mask, a) == "clean"


def test_the_same_nan_and_infinity_agree():
    assert outcome(torch.log, torch.log, torch.tensor([-1.0, 0.0, 2.0])) == "clean"


def test_integers_must_be_equal():
    big = torch.tensor([2**60, 5])
    assert outcome(torch.clone, lambda x: x + torch.tensor([1, 0]), big) == "wrong"


def test_being_nearer_float64_is_wrong_when_an_overflow_guard_stops_firing():
    def guarded(x, dtype=torch.float16):
        square = x.to(dtype) * x.to(dtype)
        return torch.where(square.isinf(), 0, square).float()

    assert outcome(guarded, lambda x: guarded(x, torch.float32), torch.tensor([3.0, 400.0])) == "wrong"


def test_the_shadow_follows_casts_views_and_writes():
    def model(x, narrow):
        y = narrow(x) / 3
        y[1:].mul_(1.1)
        y.t()[0] += y[0]
        return F.layer_norm(y, (24,)).cumsum(0)

    x = matrices(torch.float32)[0]
    with Shadow() as shadow:
        result = model(x, torch.Tensor.half)
    assert torch.equal(result, model(x, torch.Tensor.half))
    np.testing.assert_allclose(shadow.of(result), model(x, torch.Tensor.double), atol=1e-12)


def test_only_the_failure_under_study_is_a_crash():
    reference = Reference(torch.sin, torch.ones(2))
    assert reference.judge(lambda x: x[5], crash="IndexError").outcome == "crash"
    assert reference.judge(lambda x: x.nothing, crash="IndexError").outcome == "other"


def test_a_failure_is_like_another_whatever_its_sizes():
    def failure(action):
        with pytest.raises(Exception) as caught:
            action()
        return Failure.of(caught.value)

    assert failure(lambda: torch.ones(2)[5]).is_like(failure(lambda: torch.ones(30)[41]))
    assert not failure(lambda: torch.ones(2).view(5)).is_like(failure(lambda: torch.ones(2) + torch.ones(3)))


@pytest.mark.parametrize(
    "decide",
    [
        lambda x: x.argmax(-1),
        lambda x: x.topk(2).indices,
        lambda x: (x * 64).to(torch.int32),
        lambda x: (x * 64).floor() / 64,
        lambda x: torch.where(x > 0.25, x, -x),
    ],
)
def test_a_near_tie_that_rounding_tips_is_clean_and_a_fault_beside_it_is_not(decide):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=generator).bfloat16() for shape in [(2000, 16), (16, 16)])
    reference = Reference(lambda: decide(a @ b / 7))
    wider = decide(a.float() @ b.float() / 7).to(decide(a @ b).dtype)
    assert (wider.float() - decide(a @ b / 7).float()).abs().max() > 0.01
    assert not reference.compare(wider).wrong
    assert reference.compare(decide((a @ b / 7).roll(1, -1))).wrong


def test_argmax_must_pick_the_first_of_an_exact_tie():
    x = torch.tensor([[1.0, 3.0, 3.0]])
    assert outcome(lambda x: (x / 7).argmax(-1), lambda x: torch.tensor([2]), x) == "wrong"


def test_nothing_to_compare_is_never_clean():
    with pytest.raises(SetupError, match="nothing to compare"):
        Reference(lambda: None)


def test_a_run_survives_strict_json_with_its_curve_in_order():
    run = Run("wrong", error=float("inf"), curve={"8": 1.0, "32": None, "4": float("inf")})
    back = Run.from_json(json.loads(json.dumps(run.to_json(), allow_nan=False, sort_keys=True)))
    assert back == run
    assert list(back.curve) == ["8", "32", "4"]
