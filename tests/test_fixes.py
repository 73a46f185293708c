import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from firstbad import Reference
from firstbad.fixes.inductor_tensor_scale import guard_attention_fusion
from firstbad.fixes.mixtral_static_cache import keep_cache_in_step
from firstbad.models.caches import static_cache


def attention(q, k, v, mask, scale):
    return torch.softmax(q @ k.transpose(-2, -1) / scale + mask, dim=-1) @ v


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
