import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from firstbad import Reference
from firstbad.fixes.export_fake_kernel import EFFICIENT, mend_efficient_attention
from firstbad.fixes.inductor_tensor_scale import guard_attention_fusion
from firstbad.fixes.meta_tensor_longrope import tensors_as_buffers
from firstbad.fixes.mixtral_static_cache import keep_cache_in_step
from firstbad.fixes.tensorrt_sdpa_scale import fold_attention_scale, load, scale_factors
from firstbad.models.caches import static_cache


def attention(q, k, v, mask, scale):
    return torch.softmax(q @ k.transpose(-2, -1) / scale + mask, dim=-1) @ v


@pytest.mark.skipif(
    not "2.12" <= torch.__version__ < "2.15", reason="the crash is in these; test_releases.py runs it on one"
)
@pytest.mark.parametrize("scale", [torch.tensor(0.5), torch.linspace(0.5, 2, 4).view(4, 1, 1)])
def test_the_guard_works_after_a_first_compile_and_comes_off(scale):
    reference = Reference(attention, *torch.randn(3, 2, 4, 8, 16), torch.randn(8, 8), scale)
    torch._dynamo.reset()
    compiled = torch.compile(attention)
    assert reference.judge(compiled).outcome == "crash"
    guard = guard_attention_fusion()
    assert reference.judge(compiled).outcome == "clean"
    guard.close()
    assert reference.judge(compiled).outcome == "crash"


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


TOKENS = torch.arange(1, 17).view(2, 8)
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])


@pytest.mark.parametrize("make_cache", [lambda model: static_cache(model, 2, 12), lambda _: DynamicCache()])
def test_the_hook_mends_a_padded_loop_of_another_model(llama, make_cache):
    def alone():
        return torch.cat([llama(row).logits[:, -3:] for row in (TOKENS[:1], TOKENS[1:, 2:])])

    def loop():
        cache = make_cache(llama)
        llama(TOKENS[:, :5], attention_mask=MASK, past_key_values=cache)
        steps = [(TOKENS[:, [i]], torch.tensor([i + 1])) for i in range(5, 8)]
        return torch.cat([llama(x, past_key_values=cache, cache_position=at).logits for x, at in steps], 1)

    reference = Reference(alone)
    with keep_cache_in_step(llama):
        assert [reference.judge(loop).outcome for _ in range(2)] == ["clean", "clean"]
    assert reference.judge(loop).outcome == "wrong"


def test_the_hook_leaves_generate_alone_and_refuses_right_padding(llama):
    options = {"attention_mask": MASK, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = llama.generate(TOKENS[:, :5], **options)
    with keep_cache_in_step(llama):
        assert torch.equal(llama.generate(TOKENS[:, :5], **options), expected)
        with pytest.raises(ValueError, match="Pad on the left"):
            llama(TOKENS[:, :5], attention_mask=MASK.flip(1), past_key_values=DynamicCache())


def test_plain_tensors_become_buffers_and_plain_again():
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].gain = gain = torch.ones(2)
    with tensors_as_buffers(model):
        assert (list(dict(model.named_buffers())), model.state_dict()) == (["0.gain"], {})
    assert vars(model[0])["gain"] is gain and not list(model.buffers())


def test_the_mended_fake_kernel_promises_its_seed_on_the_cpu():
    def devices():
        mode = FakeTensorMode()
        q = FakeTensor(mode, torch.empty(1, 2, 8, 8, device="meta"), torch.device("cuda:0"))
        with mode:
            return [each.device.type for each in EFFICIENT(q, q, q, None, False)]

    with mend_efficient_attention():
        assert devices() == ["cuda", "cuda", "cpu", "cpu"]
    assert devices() == ["cuda"] * 4


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("onto", "other"), [("query", "key"), ("key", "query")])
def test_a_folded_scale_survives_the_loss_of_the_other_factor(dynamo, onto, other, tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x.flip(2), x)

    x, path = torch.randn(1, 2, 5, 8), tmp_path / "model.onnx"
    sizes = {} if dynamo else {"dynamic_axes": {"x": {2: "tokens", 3: "width"}}}  # the scale is then computed
    torch.onnx.export(
        Attend().eval(), (x,), path, input_names=["x"], opset_version=18, dynamo=dynamo, **sizes
    )

    def error_once_misread(graph):
        model = load(graph)
        for factors in scale_factors(model):
            factors[other].set_to(1)
        (output,) = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString()).run(
            None, {"x": x.numpy()}
        )
        return abs(output - Attend()(x).numpy()).max()

    assert (
        error_once_misread(fold_attention_scale(onnx.load(path), onto))
        < 1e-5
        < error_once_misread(onnx.load(path))
    )
