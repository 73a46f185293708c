"""What only a GPU can show: `make test-gpu`. Without one these fail, since `skipped` proves nothing."""

import importlib.util

import pytest
import torch
import transformers
from hosts import Host, blamed, inputs, run_repro

import firstbad

pytestmark = pytest.mark.gpu
torch_tensorrt = pytest.mark.skipif(
    not importlib.util.find_spec("torch_tensorrt"), reason="it is not installed"
)


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(256, (2, 32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "backend", ["tensorrt", "inductor", "decode", pytest.param("torch-tensorrt", marks=torch_tensorrt)]
)
def test_a_healthy_model_is_clean(backend, dtype):
    model, tokens = llama()
    device = "cpu" if backend == "tensorrt" else "cuda"
    diagnosis = firstbad.diagnose(model.to(device), (tokens.to(device),), backend=backend, dtype=dtype)
    assert diagnosis.outcome == "clean", diagnosis


def test_an_engine_runs_at_several_shapes():
    assert firstbad.diagnose(Host(), [inputs(6), inputs(9)], backend="tensorrt").outcome == "clean"


def overflowing_log_sum_exp(x):
    return torch.tanh((x * 400).logsumexp(-1, keepdim=True) / 400) + x


def integers_times_a_float(x):
    return x + (x > 0).long().cumsum(-1) * 0.3


@pytest.mark.parametrize(
    ("backend", "fault", "op"),
    [
        ("tensorrt", overflowing_log_sum_exp, "aten.logsumexp"),  # wrong on TensorRT-RTX 1.4 to 1.6
        pytest.param("torch-tensorrt", integers_times_a_float, "aten.mul", marks=torch_tensorrt),  # on 2.11
    ],
)
def test_a_real_wrong_result_is_located_and_worked_around(backend, fault, op, tmp_path):
    diagnosis = firstbad.diagnose(Host(c=fault), inputs(), backend=backend)
    assert (diagnosis.outcome, blamed(diagnosis)) == ("wrong", [("blocks.c", [op])])
    diagnosis.save(tmp_path)
    assert diagnosis.workaround.verified and run_repro(tmp_path) == 1


def test_a_bad_index_is_caught_before_the_assert():
    x = torch.ones(3, device="cuda")
    assert firstbad.check_index_bounds(lambda x: x[torch.tensor([3], device="cuda")], (x,)).outcome == "crash"
    assert x.sum().item() == 3
