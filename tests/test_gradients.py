"""The backward pass. The planted backends are stand-ins: AOTAutograd's graphs, edited and run in eager."""

import copy
import random

import numpy as np
import pytest
import torch
from hosts import Apply, Host, blamed, inputs, run_repro
from torch import nn
from torch.utils.checkpoint import checkpoint

from firstbad import Diagnosis, diagnose
from firstbad.judge.expected import Expected
from firstbad.judge.leaves import Gradient


def bad_backward(gm, example_inputs):
    """The backward of sigmoid is off by 5%, and that of softplus is refused."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def backward(graph, _):
        assert "softplus_backward" not in graph.code, "no kernel for this"
        for node in graph.graph.find_nodes(
            op="call_function", target=torch.ops.aten.sigmoid_backward.default
        ):
            with graph.graph.inserting_before(node):
                scaled = graph.graph.call_function(torch.ops.aten.mul.Tensor, (node.args[0], 1.05))
            node.args = (scaled, node.args[1])
        graph.recompile()
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=lambda x, _: make_boxed_func(x), bw_compiler=backward)(gm, example_inputs)


def judged(model, args=None, **options):
    return diagnose(model, args or inputs(), progress=False, **{"backend": bad_backward, **options})


def test_a_model_in_train_mode_has_its_backward_located_and_reproduced(tmp_path):
    model = Host(c=torch.sigmoid).train()
    model.blocks.a.first.weight.grad = mine = torch.ones(8, 8)
    found = judged(model)
    assert (found.outcome, blamed(found)) == ("wrong", [("blocks.c", ["aten.sigmoid"])])
    assert found.culprits[0].in_backward and "in the backward pass" in repr(found)
    assert list(found.table.query("made > 1")["operation"]) == ["backward of aten.sigmoid"]
    found.save(tmp_path)
    assert (
        found.repro.confirmed and run_repro(tmp_path) == 1 and Diagnosis.load(tmp_path).settings["gradients"]
    )
    assert model.blocks.a.first.weight.grad is mine and model.blocks.b.first.weight.grad is None


@pytest.mark.parametrize(("mode", "gradients"), [("eval", None), ("train", False)])
def test_a_clean_without_gradients_says_so(mode, gradients):
    found = judged(getattr(Host(c=torch.sigmoid), mode)(), gradients=gradients)
    assert found.outcome == "clean" and "forward only" in found.notes[-1]


@pytest.mark.parametrize("seed", range(4))
def test_faults_planted_in_the_backward_alone_are_each_found(seed):
    rng = random.Random(seed)
    healthy = [torch.tanh, torch.relu, nn.GELU(), nn.LayerNorm(8), nn.Dropout(0.3), nn.Softmax(-1)]
    guilty = sorted(rng.sample("abcd", seed % 3))
    model = Host(**{name: torch.sigmoid if name in guilty else rng.choice(healthy) for name in "abcd"})
    found = judged(model.train(), gradients=True, locate_only=True)
    assert found.outcome == ("wrong" if guilty else "clean")
    assert blamed(found) == [(f"blocks.{name}", ["aten.sigmoid"]) for name in guilty]


def test_a_dynamic_dimension_is_tried_at_another_size_in_training_too():
    torch._dynamo.maybe_mark_dynamic(x := inputs()[0], 1)
    found = judged(Host().train(), (x,))
    assert found.outcome == "clean" and "2 calls" in found.notes[-1] and "and backward" in found.notes[-1]


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.gate = nn.Linear(8, 256), nn.Linear(8, 1)

    def forward(self, x):
        self.kept = self.gate(x).tanh().mean()
        logits = self.out(x)
        return logits.logsumexp(-1).mean(), logits


@pytest.mark.parametrize(
    ("change", "outcome"),
    [(lambda loss: loss, "clean"), (lambda loss: 1.5 * loss - 0.5 * loss.detach(), "wrong")],
)
def test_a_loss_beside_its_logits_is_judged_and_a_side_result_is_no_fault(change, outcome):
    def backend(model):
        compiled = torch.compile(model, backend="aot_eager")
        return lambda x: (change((both := compiled(x))[0]), both[1])

    model = WithLoss()
    with torch.inference_mode():
        found = judged(model, inputs(1024), backend=backend, verdict_only=True)
    assert found.outcome == outcome, found


def test_a_crash_in_the_backward_pass_is_located():
    found = judged(Host(b=nn.functional.softplus), gradients=True, locate_only=True)
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.b", ["aten.softplus"])])
    assert "in its backward pass" in found.summary


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.ops.aten.sigmoid_backward(grad, grad.new_full((), 0.5))


def test_a_custom_function_is_one_operation():
    found = judged(Host(d=lambda x: Reversal.apply(x)), gradients=True)
    assert blamed(found) == [("blocks.d", ["Reversal.apply"])] and found.repro.confirmed


class Step(nn.Module):
    """Tied weights, a bias whose gradient is zero, statistics, dropout, checkpointing, and its own loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out, self.unused = nn.Embedding(20, 8), nn.Linear(8, 20), nn.Linear(8, 2)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2))
        self.inner, self.out.weight = nn.Linear(8, 8), self.embed.weight

    def forward(self, ids):
        hidden = checkpoint(self.inner, self.body(self.embed(ids)), use_reentrant=False)
        return {"loss": nn.functional.cross_entropy(self.out(hidden), ids), "more": self.unused(hidden)}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_real_training_step_is_clean(dtype):
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        found = judged(Step(), (torch.arange(40) % 20,), backend="inductor", gradients=True)
    assert found.outcome == "clean" and "forward and backward" in found.notes[-1], found


def test_a_missing_gradient_is_wrong():
    def backend(model):
        model.blocks.b.first.bias.requires_grad_(False)
        return model

    found = judged(Host().train(), backend=backend, verdict_only=True)
    assert found.outcome == "wrong" and "the gradient of blocks.b.first.bias is missing" in found.summary


def test_a_gradient_that_eager_stops_is_wrong():
    model = nn.Sequential(nn.Linear(8, 8), Apply(torch.detach), nn.Linear(8, 8))
    found = judged(model, backend=lambda model: lambda x: model[2](model[0](x)), verdict_only=True)
    assert found.outcome == "wrong" and "is not there in eager" in found.summary


def test_the_weights_that_a_function_closes_over_are_judged():
    model = Host(a=torch.sigmoid)
    assert judged(lambda x: model(x), gradients=True, verdict_only=True).outcome == "wrong"


def test_a_backend_that_trains_its_own_copy_is_not_blamed():
    def hidden(model):
        twin = copy.deepcopy(model)
        return lambda x: twin(x)

    assert "forward and backward" in judged(Host().train(), backend=copy.deepcopy).notes[-1]
    assert "copies of the weights" in judged(Host().train(), backend=hidden).notes[-1]
    assert judged(Host(), backend=hidden, gradients=True).outcome == "error"


def test_a_backend_with_no_backward_pass():
    found = judged(Host().train(), backend=lambda model: torch.no_grad()(model))
    assert found.outcome == "clean" and "Gradients were not judged" in found.notes[-1]
    assert "no backward pass" in judged(Host(), backend="onnxruntime", gradients=True).summary


@pytest.mark.parametrize(
    ("fault", "op", "words"),
    [
        (lambda x: (x.abs() * 1e-3 + 1e-3).reciprocal() * 1e-3, "aten.reciprocal", "inf"),
        (lambda x: (x * 3e4).clamp(-6e4, 6e4).mul(1e-4).mul(1e-4), "aten.mul", "vanishes"),
    ],
)
def test_the_first_gradient_that_float16_loses(fault, op, words):
    found = judged(Host(b=fault), backend="eager", dtype="float16", gradients=True, locate_only=True)
    assert (found.outcome, blamed(found)) == ("wrong", [("blocks.b", [op])]), found
    assert found.culprits[0].in_backward and words in found.culprits[0].detail


@pytest.mark.parametrize(("fault", "is_wrong"), [(0.0, False), (300.0, True)])
def test_a_part_may_stray_as_far_as_eagers_own_do_where_many_kinks_are_crossed(fault, is_wrong):
    draw = np.random.default_rng(0)
    truth, spread = draw.standard_normal((64, 64)), np.full((64, 64), 0.3)
    eager, got = (truth + draw.normal(0, 0.05, truth.shape) for _ in range(2))
    eager[1, 2], got[3, 4] = truth[1, 2] + 3, truth[3, 4] + 2  # jumps that no shaken run made
    truth[9], eager[9], got[9], spread[9] = (x[9] / 1000 for x in (truth, eager, got + fault, spread))
    name = Gradient("the gradient of w")
    expected = Expected({name: eager.astype("f4")}, {name: truth}, spread=lambda *_: [spread])
    assert expected.compare({name: got.astype("f4")}).wrong == is_wrong


@pytest.mark.parametrize(
    ("error", "spread", "is_wrong"), [(0.018, 0.2, False), (0.018, 0.002, True), (0.2, 1, True)]
)
def test_a_loss_that_eager_gets_right_by_luck_is_judged_by_the_shaken_runs(error, spread, is_wrong):
    expected = Expected(
        {"loss": np.float32(12.001)}, {"loss": np.float64(12)}, spread=lambda *_: [np.array(spread)]
    )
    assert expected.compare({"loss": np.float32(12 + error)}).wrong == is_wrong
