"""What only a GPU can show: `make test-gpu`. Without one, each test goes as far as it can and is skipped."""

from importlib import metadata

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hosts import Apply, Host, blamed, inputs, run_repro
from packaging.specifiers import SpecifierSet
from torch.nn.attention import SDPBackend, sdpa_kernel

import firstbad
from firstbad.sweep.interpreter import gpu

pytestmark = pytest.mark.gpu
cuda = pytest.mark.skipif(not gpu(), reason="there is no GPU")
DTYPES = ["float32", "float16", "bfloat16"]
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def diagnose(*arguments, **options):
    found = firstbad.diagnose(*arguments, progress=False, **options)
    print(found)
    if found.outcome == "skipped":
        pytest.skip(found.summary)
    return found


def only_on(package, releases):
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    is_there = package in installed and installed[package] in SpecifierSet(releases)
    return pytest.mark.skipif(not is_there, reason=f"it needs {package}{releases}")


def healthy(name, device):
    torch.manual_seed(0)
    tokens, images = torch.randint(256, (2, 32)), torch.randn(2, 3, 64, 64)
    if name == "llama":
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=256, use_cache=False, **SMALL)
        )
    elif name == "bert":
        model = transformers.BertModel(transformers.BertConfig(vocab_size=256, **SMALL))
    elif name == "vit":
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=64, num_labels=10, **SMALL)
        )
    else:
        config = transformers.ResNetConfig(hidden_sizes=[32, 64, 128], depths=[2, 2, 2], layer_type="basic")
        model = transformers.ResNetModel(config)
    return model.eval().to(device), ((tokens if name in ("llama", "bert") else images).to(device),)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["llama", "bert", "vit", "resnet"])
@pytest.mark.parametrize("backend", ["tensorrt", "torch-tensorrt", pytest.param("inductor", marks=cuda)])
def test_a_healthy_model_is_clean(backend, name, dtype):
    device = "cuda" if gpu() and (backend == "inductor" or name in ("bert", "resnet")) else "cpu"
    assert (
        diagnose(*healthy(name, device), backend=backend, dtype=dtype, verdict_only=True).outcome == "clean"
    )


@cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_healthy_decoding_is_clean(dtype):
    assert diagnose(*healthy("llama", "cuda"), backend="decode", dtype=dtype, steps=4).outcome == "clean"


@pytest.mark.parametrize("backend", ["tensorrt", "torch-tensorrt"])
def test_an_engine_runs_at_several_shapes_and_strides(backend):
    calls = [(x.mT.contiguous().mT,) for (x,) in (inputs(6), inputs(9))]
    assert diagnose(Host(), calls, backend=backend, verdict_only=True).outcome == "clean"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_file_runs_on_strided_feeds(dtype, tmp_path):
    model, (x,) = healthy("resnet", "cpu")
    torch.onnx.export(model.to(dtype), (x.to(dtype),), tmp_path / "model.onnx", dynamo=True)
    feed = (np.asfortranarray(x.to(dtype).numpy()),)
    assert diagnose(tmp_path / "model.onnx", feed, backend="tensorrt", verdict_only=True).outcome == "clean"


@cuda
@pytest.mark.parametrize("name", ["llama", "vit", "resnet"])
@pytest.mark.parametrize(("scale", "outcome"), [(1, "clean"), (1.02, "wrong")])
def test_an_engine_behind_a_callable_may_use_tf32(name, scale, outcome):
    from firstbad.engines.exported import OnTensorRT

    def backend(model, args):
        engine = OnTensorRT(torch.onnx.export(model, args, dynamo=True)).build([(args, {})])
        return lambda *args: [each * scale for each in engine(*args)]

    assert diagnose(*healthy(name, "cpu"), backend=backend, verdict_only=True).outcome == outcome


@only_on("torch-tensorrt-rtx", ">=2.10")
@pytest.mark.parametrize(
    "options",
    [{"enable_autocast": True, "autocast_low_precision_type": "float16"}, {"require_full_compilation": True}],
)
def test_settings_of_torch_tensorrt(options):
    assert diagnose(Host(), inputs(), backend="torch-tensorrt", options=options).outcome == "clean"


@cuda
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize(("scale", "outcome"), [(64**-0.5, "clean"), (64**-0.25, "wrong")])
def test_fused_attention_is_judged_by_its_mathematics(kernel, scale, outcome):
    def fused(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def by_hand(q, k, v):
        return (q @ k.mT * scale + q.new_full((300, 300), -torch.inf).triu(1)).softmax(-1) @ v

    torch.manual_seed(0)
    found = firstbad.Reference(fused, *torch.randn(3, 2, 4, 300, 64, device="cuda").half()).judge(by_hand)
    assert found.outcome == outcome and 0 < found.comparison.rounding < 0.01


def overflowing_log_sum_exp(x):
    return torch.tanh((x * 400).logsumexp(-1, keepdim=True) / 400) + x


def integers_times_a_float(x):
    return x + (x > 0).long().cumsum(-1) * 0.3


def too_long_a_sort(x):
    return x.repeat(1, 1, 512).sort(dim=-1).values[..., ::512]


def scattered(x):
    return x.scatter_add(1, torch.zeros_like(x, dtype=torch.long), x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize(
    ("backend", "fault", "outcome", "op"),
    [
        pytest.param(
            "tensorrt",
            overflowing_log_sum_exp,
            "wrong",
            "aten.logsumexp",
            marks=only_on("tensorrt-rtx", "<1.7"),
        ),
        pytest.param(
            "torch-tensorrt",
            integers_times_a_float,
            "wrong",
            "aten.mul",
            marks=only_on("torch-tensorrt-rtx", "==2.11.*"),
        ),
        pytest.param("tensorrt", too_long_a_sort, "crash", "aten.sort", marks=cuda),
        pytest.param("tensorrt", scattered, "crash", "aten.scatter_add", marks=cuda),
    ],
)
def test_a_real_fault_is_located_and_worked_around(backend, fault, outcome, op, device, tmp_path):
    found = diagnose(Host(c=fault).to(device), (inputs()[0].to(device),), backend=backend)
    assert (found.outcome, blamed(found)) == (outcome, [("blocks.c", [op])])
    found.save(tmp_path)
    assert found.workaround.verified and found.repro.confirmed and run_repro(tmp_path) == 1


@cuda
def test_inputs_from_a_file_follow_the_model(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=inputs()[0].numpy())
    assert diagnose(Host().cuda(), inputs=tmp_path / "inputs.npz", backend="export").outcome == "clean"


@cuda
def test_lack_of_gpu_memory_blames_nobody():
    found = diagnose(
        Apply(torch.sin), (torch.ones(3).cuda(),), backend=lambda _: lambda x: x.new_empty(2**42)
    )
    assert found.outcome == "error" and "not enough memory" in found.summary


def asserts_on_erfc(model, args):
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(model)(*args)

    def compiled(x):
        if "erfc" in graph.code:
            x[torch.tensor([len(x)], device=x.device)]
        return graph(x)

    return compiled


@cuda
def test_a_device_side_assert_is_located_and_spares_the_caller():
    x = inputs()[0].cuda()
    found = diagnose(Host(b=torch.erfc).cuda(), (x,), backend=asserts_on_erfc)
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.b", ["aten.erfc"])])
    assert found.repro.confirmed and x.isfinite().all()


@cuda
@pytest.mark.parametrize("name", ["llama", "bert", "vit", "resnet"])
def test_a_healthy_training_step_is_clean(name):
    model, args = healthy(name, "cuda")
    assert diagnose(model.train(), args, gradients=True, verdict_only=True).outcome == "clean"


@cuda
def test_a_bad_index_is_caught_before_the_assert():
    x = torch.ones(3, device="cuda")
    assert firstbad.check_index_bounds(lambda x: x[torch.tensor([3], device="cuda")], (x,)).outcome == "crash"
    assert x.sum().item() == 3
