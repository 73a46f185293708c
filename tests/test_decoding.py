"""`--backend decode`, on a tiny Llama and on a model written by hand."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from firstbad import Diagnosis, diagnose

TOKENS = torch.tensor([[5, 41, 17, 29, 8], [0, 0, 33, 9, 12]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}


def llama(**settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=3, initializer_range=0.2, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def first_bad(diagnosis):
    return diagnosis.outcome, [(each.step, each.module) for each in diagnosis.culprits]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_padded_batch_is_clean_with_both_caches(dtype):
    diagnosis = diagnose(llama(), PADDED, backend="decode", steps=4, dtype=dtype)
    assert (diagnosis.outcome, diagnosis.full_builds) == ("clean", 2)
    assert diagnosis.table.groupby("layer").size().tolist() == [5] * 4


def test_padding_on_the_right_is_moved_and_said_to_be():
    diagnosis = diagnose(llama(), {k: x.flip(1) for k, x in PADDED.items()}, backend="decode", steps=2)
    assert diagnosis.outcome == "clean" and "padding" in diagnosis.notes[0]


def test_an_encoder_and_decoder_needs_no_start_token():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, decoder_start_token_id=0)
    ).eval()
    assert diagnose(model, PADDED, backend="decode", steps=3).outcome == "clean"


def test_a_static_cache_that_loses_a_slot(monkeypatch, tmp_path):
    update = transformers.StaticCache.update

    def forgetful(self, keys, values, layer, *args, **kwargs):
        is_lost = layer == 1 and self.get_seq_length(layer) == 7
        return update(self, keys, values * (not is_lost), layer, *args, **kwargs)

    monkeypatch.setattr(transformers.StaticCache, "update", forgetful)
    diagnosis = diagnose(llama(), PADDED, backend="decode", steps=5)
    assert first_bad(diagnosis) == ("wrong", [(3, "model.layers.1.self_attn")])
    assert diagnosis.culprits[0].ops[0].startswith("StaticCache.")
    assert diagnosis.workaround.summary == "Use generate with a dynamic cache."
    assert diagnosis.repro is None  # the fault is in this process alone
    wrong = diagnosis.table.query("excess > 1")
    assert (wrong["step"].min(), "model.layers.0" in set(wrong["layer"])) == (3, False)
    assert "<img" in diagnosis.save(tmp_path).read_text()
    assert Diagnosis.load(tmp_path).plot().png()


def test_a_loop_that_drops_the_mask():
    def loop(model, input_ids, attention_mask, keep_mask):
        output = model(input_ids, attention_mask=attention_mask, use_cache=True)
        for _ in range(3):
            attention_mask = F.pad(attention_mask, (0, 1), value=1)
            given = {"attention_mask": attention_mask} if keep_mask else {}
            output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values, **given)

    right = diagnose(
        llama(), PADDED, backend="decode", loop=lambda model, **x: loop(model, **x, keep_mask=True)
    )
    wrong = diagnose(
        llama(), PADDED, backend="decode", loop=lambda model, **x: loop(model, **x, keep_mask=False)
    )
    assert first_bad(right) == ("clean", [])
    assert first_bad(wrong) == ("wrong", [(1, "model.layers.0.self_attn")])
    assert wrong.workaround.verified


class Smooth(nn.Module):
    """A causal filter over three tokens, which keeps the last two as its cache."""

    def __init__(self, kept):
        super().__init__()
        self.kept, self.mix = kept, nn.Conv1d(8, 8, 3)

    def forward(self, x, past):
        text = torch.cat([x.new_zeros(len(x), 2, 8) if past is None else past, x], dim=1)
        return self.mix(text.mT).mT, text[:, self.kept]


class ByHand(nn.Module):
    def __init__(self, kept=slice(-2, None)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(64, 8), nn.Linear(8, 64)
        self.layers = nn.ModuleList([Smooth(slice(-2, None)), Smooth(kept)])

    def forward(self, tokens, past_key_values=(None, None)):
        x, cache = self.embed(tokens), []
        for layer, past in zip(self.layers, past_key_values, strict=True):
            x, kept = layer(x, past)
            cache.append(kept)
        return self.head(x), cache


@pytest.mark.parametrize(
    ("kept", "found"),
    [
        (slice(-2, None), ("clean", [])),
        (slice(-3, -1), ("wrong", [(1, "layers.1")])),
        (slice(-1, None), ("crash", [(1, "layers.1.mix")])),
    ],
)
def test_a_model_written_by_hand(kept, found):
    assert first_bad(diagnose(ByHand(kept), (TOKENS,), backend="decode", steps=3)) == found


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"loop": lambda model, tokens: None}, "never called"),
        ({"loop": lambda model, tokens: model(tokens)}, "No step used a cache"),
        ({"loop": lambda model, tokens: 1 / 0}, "ZeroDivisionError"),
        ({"steps": 0}, "steps"),
        ({"cache": "statik"}, "Did you mean 'static'"),
        ({"backend": "export", "steps": 3}, "takes no `steps`"),
    ],
)
def test_what_cannot_be_judged_is_never_clean(options, said):
    diagnosis = diagnose(ByHand(), (TOKENS,), **{"backend": "decode", **options})
    assert diagnosis.outcome == "error" and said in diagnosis.summary
