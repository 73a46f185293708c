"""A small part beside a large one, lost digits, ties and TF32: each fault beside its healthy twin."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from firstbad import Reference, diagnose
from firstbad.judge.expected import Expected
from firstbad.subjects.torch.shadow import Shadow, _attention

# The smallest fault, as a share of the values, that docs/verdicts.md promises to see in a shallow model.
SEEN = {
    torch.float32: {"leaf": 1e-4, "slice": 5e-4, "element": 2e-3},
    torch.float16: {"leaf": 0.02, "slice": 0.04, "element": 0.1},
    torch.bfloat16: {"leaf": 0.15, "slice": 0.3, "element": 0.8},
}


def verdict(model, *args, backend):
    return diagnose(model, args, backend=backend, verdict_only=True, progress=False)


def then(change):
    return lambda model: lambda *args: change(model(*args))


def random_model(seed, dtype):
    """The model, a twin that rounds in other places, and an input. Its scales span six decades."""
    torch.manual_seed(seed)
    depth, width, rows, columns = (
        int(torch.randint(low, high, ())) for low, high in [(1, 4), (8, 64), (16, 40), (16, 40)]
    )
    weights = [(torch.randn(width, n) / width**0.5).to(dtype) for n in [width] * depth + [columns]]
    activation = [torch.tanh, F.gelu, torch.relu, F.silu][seed % 4]
    last = [torch.clone, torch.sigmoid, torch.relu][seed % 3]
    shape = [(columns,), (rows, 1), (rows, columns)][seed // 4 % 3]
    scales = (10 ** torch.empty(shape).uniform_(-3, 3)).to(dtype)

    def run(x, product):
        for weight in weights[:-1]:
            x = x + activation(product(x, weight))
        y = product(x, weights[-1])
        return last(y) * scales, y * 1e-3

    def in_halves(x, weight):
        return x[:, ::2] @ weight[::2] + x[:, 1::2] @ weight[1::2]

    return lambda x: run(x, torch.matmul), lambda x: run(x, in_halves), torch.randn(rows, width).to(dtype)


@pytest.mark.parametrize("dtype", SEEN)
@pytest.mark.parametrize("seed", range(12))
def test_one_spoilt_slice_element_or_leaf_is_wrong_and_the_twin_is_clean(seed, dtype):
    model, twin, x = random_model(seed, dtype)
    reference, (scaled, small) = Reference(model, x), twin(x)
    assert not reference.compare((scaled, small)).wrong
    assert reference.compare((scaled, small * (1 + SEEN[dtype]["leaf"]))).wrong
    # An element that cancels to nearly nothing has no digits to spoil, so the faults go where there are some.
    is_solid = small > small.float().std()
    row, column = is_solid.nonzero()[scaled[is_solid].abs().argmin()]
    for kind, place in [("slice", np.s_[row]), ("slice", np.s_[:, column]), ("element", np.s_[row, column])]:
        spoilt = scaled.clone()
        spoilt[place] *= 1 - SEEN[dtype][kind]
        assert reference.compare((spoilt, small)).wrong, place


def test_a_spoilt_part_is_named_beside_its_size():
    scales = torch.tensor([1e3, 1e-3])
    found = Reference(lambda x: x.cos() * scales, torch.zeros(40, 2)).compare(
        scales * torch.tensor([[1, -1]] * 40)
    )
    assert str(found).startswith("output is off by 0.002 at [:, 1] on values of up to 0.001")


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.FLOAT16])
@pytest.mark.parametrize(("sign", "outcome"), [(1, "clean"), (-1, "wrong")])
def test_a_small_channel_of_an_onnx_file(tmp_path, dtype, sign, outcome):
    weight = np.random.default_rng(0).normal(size=(24, 20))

    def save(name, sign, is_folded):
        scales = np.array([1e3] * 19 + [sign * 2e-3])
        held = {"w": weight * scales, "s": np.ones(20)} if is_folded else {"w": weight, "s": scales}
        held = [
            numpy_helper.from_array(x.astype(helper.tensor_dtype_to_np_dtype(dtype)), key)
            for key, x in held.items()
        ]
        nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Mul", ["h", "s"], ["y"])]
        ports = [
            [helper.make_tensor_value_info(key, dtype, [32, size])] for key, size in [("x", 24), ("y", 20)]
        ]
        graph = helper.make_graph(nodes, "g", *ports, held)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10),
            tmp_path / name,
        )
        return tmp_path / name

    found = diagnose(save("a.onnx", sign, True), reference=save("b.onnx", 1, False), verdict_only=True)
    assert found.outcome == outcome


def test_a_small_channel_is_located():
    class Shrunk(nn.Module):
        def forward(self, x):
            return x * torch.tensor([1e3] * 7 + [1e-4])

    def flushing(model):
        class Flush(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                return F.hardshrink(result, 1e-3) if function.__name__ == "mul" else result

        def call(*args):
            with Flush():
                return model(*args)

        return call

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), Shrunk()).half()
    found = diagnose(model, (torch.randn(32, 8).half(),), backend=flushing, progress=False)
    assert [(each.module, each.ops) for each in found.culprits] == [("3", ["aten.mul"])]
    assert found.repro.confirmed


def test_a_channel_that_a_narrow_dtype_flushes_to_zero_is_wrong():
    def outcome(smallest):
        scales = torch.tensor([1, smallest])
        x = torch.rand(40, 2, generator=torch.Generator().manual_seed(0)) + 1
        model = lambda x: (x * scales.to(x.dtype)).square().sqrt()  # noqa: E731
        return diagnose(model, (x,), backend="eager", dtype="float16", verdict_only=True).outcome

    assert (outcome(0.1), outcome(1e-4)) == ("clean", "wrong")


def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


@pytest.mark.parametrize("change", [torch.zeros_like, torch.neg, lambda y: y * 1.05])
@pytest.mark.parametrize("beside", [lambda y: y, lambda y: torch.stack([y, y * 0 + 1e6])])
def test_where_no_digits_are_left_only_eagers_answer_is_clean(change, beside):
    x = torch.randn(48, 64, generator=torch.Generator().manual_seed(0)) + 4000
    reference = Reference(lambda x: beside(variance(x)), x)
    assert not reference.compare(beside(variance(x))).wrong
    assert reference.compare(beside(change(variance(x)))).wrong


def test_lost_digits_and_nan_are_traced_to_their_line():
    found = verdict(variance, torch.randn(48, 64) + 4000, backend=then(torch.zeros_like))
    assert found.outcome == "wrong" and "aten.sub at" in " ".join(found.notes)
    for void, op in [(lambda x: (-x.exp()).sqrt() + 1, "aten.sqrt"), (lambda x: x[x > 9] * 2, "aten.index")]:
        found = verdict(void, torch.randn(8), backend=lambda model: model)
        assert found.outcome == "error" and op in found.summary
    assert verdict(lambda x: x.log(), -torch.ones(3), backend=then(torch.zeros_like)).outcome == "wrong"
    found = verdict(lambda x: (x, x.log()), -torch.ones(3), backend=lambda model: model)
    assert found.outcome == "clean" and "output[1]" in " ".join(found.notes)


def last_first(x):
    """A descending order that breaks ties in its own way."""
    order = torch.randperm(x.shape[-1], generator=torch.Generator().manual_seed(99))
    return order[x[..., order].argsort(dim=-1, descending=True, stable=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[:, 1:4].int(), lambda y: y.T.float()])
def test_an_index_is_excused_only_if_its_value_ties(dtype, view):
    x = torch.randint(0, 3, (4, 90), generator=torch.Generator().manual_seed(0)).to(dtype)
    reference, right = Reference(lambda x: view(x.topk(6).indices), x), last_first(x)[:, :6]
    assert not reference.compare(view(right)).wrong
    for wrong in (last_first(x)[:, -6:], right[:, :1].expand(4, 6), right - 90, (right + 1) % 90):
        assert reference.compare(view(wrong)).wrong


def test_what_follows_from_tied_indices_is_excused_only_as_far_as_they_go():
    x = torch.randint(0, 2, (2, 120), generator=torch.Generator().manual_seed(0)).float()
    reference = Reference(lambda x: x.argsort(descending=True) + 1, x)
    assert not reference.compare(last_first(x) + 1).wrong
    assert reference.compare(torch.ones(2, 120, dtype=torch.long)).wrong
    assert reference.compare(last_first(x) + 500).wrong


@pytest.mark.parametrize(("sign", "outcome"), [(1, "clean"), (-1, "wrong")])
def test_a_fault_behind_a_tie_is_found(sign, outcome):
    def backend(model):
        class Reordered(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ == "topk":
                    indices = args[0].argsort(descending=True, stable=True)[:, :4]
                    return torch.return_types.topk((args[0].gather(1, indices), indices))
                result = function(*args, **(kwargs or {}))
                return result * sign if function.__name__ == "gather" else result

        def call(*args):
            with Reordered():
                return model(*args)

        return call

    torch.manual_seed(0)
    scores, boxes = -torch.rand(16, 40), torch.randn(16, 40)
    assert (
        verdict(lambda s, b: b.gather(1, s.relu().topk(4)[1]), scores, boxes, backend=backend).outcome
        == outcome
    )


@pytest.mark.parametrize(("offset", "outcome"), [(0, "clean"), (300, "wrong")])
def test_a_small_sum_that_a_narrow_dtype_ruins_is_no_near_tie(offset, outcome):
    x = torch.linspace(0.1, 0.2, 64) + offset * torch.tensor([1, -1]).repeat(32)
    assert diagnose(torch.sum, (x,), backend="eager", dtype="bfloat16", locate_only=True).outcome == outcome


def test_eager_being_more_exact_than_it_need_be_blames_nobody():
    for x in (torch.rand(40_000, generator=torch.Generator().manual_seed(0)), torch.full((40_000,), 0.1)):
        reference, in_a_loop = Reference(lambda x: x.cumsum(0), x), torch.from_numpy(x.numpy().cumsum())
        assert not reference.compare(in_a_loop).wrong and reference.compare(in_a_loop * 1.01).wrong

    x = torch.randn(4, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 100
    reference = Reference(lambda x: F.layer_norm(x, (64,)), x)
    assert not reference.compare((x - x.mean(-1, True)) / (variance(x)[:, None] + 1e-5).sqrt()).wrong
    assert reference.compare(F.layer_norm(x.float(), (64,)).double()).wrong


@pytest.mark.parametrize("how", [{}, {"is_causal": True}, {"scale": 0.3, "attn_bias": torch.randn(300, 300)}])
def test_the_plain_mathematics_of_fused_attention(how):
    q, k, v = (torch.randn(2, heads, 300, 8, dtype=torch.float64) for heads in (4, 2, 2))
    mask = how["attn_bias"].double() if "attn_bias" in how else None
    fused = F.scaled_dot_product_attention(
        q, k, v, mask, 0, "is_causal" in how, scale=how.get("scale"), enable_gqa=True
    )
    torch.testing.assert_close(_attention(q, k, v, **how), fused)


def test_an_operation_with_no_float64_kernel_hands_on_its_inputs_error():
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).half()
    reference = Reference(lambda x: doubled((x + 30) - 30), x)
    assert not reference.compare(doubled(x)).wrong and reference.compare(doubled(x) * 1.2).wrong
    with Shadow() as shadow:
        result = doubled(x)
    assert not torch.equal(shadow.of(result), result.double())


@pytest.mark.parametrize(
    "failure",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4294967296 bytes"),
        RuntimeError("Cannot find a working triton installation."),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
    ],
)
def test_a_fault_of_the_machine_is_an_error(failure):
    def backend(model):
        raise RuntimeError("the compiler failed") from failure

    assert verdict(torch.sin, torch.ones(3), backend=backend).outcome == "error"


def log_spectrum(x):
    spectrum = torch.fft.rfft(x)
    return (spectrum.real**2 + spectrum.conj().imag ** 2).log()


@pytest.mark.parametrize("model", [log_spectrum, lambda x: torch.cdist(x[:, :16], x[:, :16])])
@pytest.mark.parametrize(("scale", "outcome"), [(1, "clean"), (1.02, "wrong")])
def test_noise_is_kept_through_complex_views_and_inside_a_distance(model, scale, outcome):
    torch.manual_seed(0)
    x = torch.arange(64.0).mul(torch.pi / 4).sin() + torch.randn(40, 64) * (
        1e-3 if model is log_spectrum else 1
    )

    def in_float64(x):
        return model(x.double()).float() * scale

    found = Reference(model, x).judge(in_float64)
    assert found.outcome == outcome and found.comparison.rounding > 1e-5


@pytest.mark.parametrize(
    ("rows", "answer", "outcome"), [(1, 1.1, "clean"), (1, 0, "wrong"), (1, 3, "wrong"), (20, 1.1, "wrong")]
)
def test_a_rare_row_that_eager_loses_may_be_nearer_float64(rows, answer, outcome):
    exact = np.random.default_rng(0).normal(size=(400, 32))
    eager, got = exact.astype(np.float32), exact.astype(np.float32)
    eager[:rows] *= 1.9
    got[:rows] *= answer
    assert Expected({"y": eager}, {"y": exact}).compare({"y": got}).wrong == (outcome == "wrong")
