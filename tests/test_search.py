"""The search, on backends with planted faults."""

import copy
import os
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hosts import Apply, Host, blamed, inputs, planted, run_repro
from torch import nn

from firstbad import diagnose

torch._dynamo.reset()  # imported here once, rather than in every forked diagnosis


def locate(model, args=None, backend=planted, **options):
    return diagnose(model, args or inputs(), backend=backend, locate_only=True, progress=False, **options)


def fused(x):
    return x.cos().exp()


def test_a_healthy_model_takes_one_build():
    found = locate(Host())
    assert (found.outcome, found.culprits, found.full_builds) == ("clean", [], 1)


def test_a_wrong_operation_is_named_with_its_line_and_its_error():
    found = locate(Host(b=lambda x: x.sin() * 2))
    assert (found.outcome, blamed(found)) == ("wrong", [("blocks.b", ["aten.sin"])])
    assert "test_search.py:" in found.culprits[0].source
    assert "x.sin() * 2" in found.culprits[0].code
    assert found.full_builds <= 3
    table = found.table.set_index("operation")
    assert table.loc["aten.sin", "made"] > 100
    assert table["made"].iloc[-1] < 1 < table["inherited"].iloc[-1]


def test_a_bug_that_needs_fusion():
    assert blamed(locate(Host(c=fused))) == [("blocks.c", ["aten.cos", "aten.exp"])]


def test_a_fusion_across_two_modules_blames_what_holds_both():
    model = nn.Sequential(Host(), Apply(torch.cos), Apply(torch.exp), Host())
    assert blamed(locate(model)) == [("", ["aten.cos", "aten.exp"])]


@pytest.mark.parametrize(
    ("early", "late", "ops"),
    [
        (torch.sin, fused, [["aten.sin"], ["aten.cos", "aten.exp"]]),
        (torch.sin, torch.erf, [["aten.sin"], ["aten.erf"]]),
        (torch.erf, torch.erf, [["aten.erf"], ["aten.erf"]]),
        (torch.sin, torch.sin, [["aten.sin"], ["aten.sin"]]),
    ],
)
def test_two_faults_come_in_the_order_of_execution(early, late, ops):
    assert blamed(locate(Host(a=early, c=late))) == list(zip(["blocks.a", "blocks.c"], ops, strict=True))


def test_a_crash_that_only_a_cut_piece_has_blames_nobody():
    def one_input_only(model, args):
        if len(args) > 1:
            raise NotImplementedError("this backend takes a single input")
        return planted(model, args)

    diagnosis = diagnose(Host(b=torch.erf), inputs(), backend=one_input_only, locate_only=True)
    assert blamed(diagnosis) == [("blocks.b", ["aten.erf"])]


def test_a_near_tie_does_not_excuse_a_fault_beside_it():
    def flips(x):  # both sides are the same number, rounded in two ways
        return torch.where(x / 3 * 3 > x * 7 / 7 + 1e-9, x, -x)

    assert locate(Host(a=flips)).outcome == "clean"
    assert blamed(locate(Host(a=flips, c=torch.sin))) == [("blocks.c", ["aten.sin"])]


def test_the_operation_that_raises_can_be_innocent():
    found = locate(Host(b=lambda x: x.atan().relu()))
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.b", ["aten.atan"])])
    assert "dtype" in found.culprits[0].detail


def test_a_segfault_is_a_crash_with_a_repro(tmp_path):
    found = diagnose(Host(c=torch.lgamma), inputs(), backend=planted, progress=False)
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.c", ["aten.lgamma"])])
    assert "SIGSEGV" in found.summary
    found.save(tmp_path)
    assert run_repro(tmp_path) == 1


@pytest.mark.parametrize("in_place", [False, True])
def test_a_backend_that_goes_by_module_names(in_place):
    def backend(model):
        model = model if in_place else copy.deepcopy(model)
        model.blocks["c"].first.weight.data.mul_(1.1)
        return model

    assert blamed(locate(Host(d=lambda x: x.floor()), backend=backend)) == [
        ("blocks.c.first", ["aten.linear"])
    ]


def test_a_backend_that_goes_by_module_types():
    def backend(model):
        for module in model.modules():
            if isinstance(module, nn.GELU):
                module.approximate = "tanh"
                module.register_forward_hook(lambda _, __, output: output * 1.01)
        return model

    assert blamed(locate(Host(b=nn.GELU()), backend=backend)) == [("blocks.b.middle", ["aten.gelu"])]


def test_a_fault_that_cannot_be_narrowed_is_said_to_be_so():
    found = locate(
        Host(), backend=lambda model: (lambda x: model(x) + 1) if isinstance(model, Host) else model
    )
    assert [(each.module, each.minimal) for each in found.culprits] == [("", False)]
    assert "Not narrowed down" in repr(found)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))
        self.history, self.norm = [], nn.BatchNorm1d(6)

    def forward(self, x):
        self.total += x.mean((0, 1))
        self.history.append(1)
        return self.norm(x.add_(1)) + self.total


def test_a_lost_write_is_wrong():
    def forgetful(model):
        return lambda *args: copy.deepcopy(model)(*args)

    assert locate(Counting(), backend=copy.deepcopy).outcome == "clean"
    assert locate(Counting(), backend=forgetful).outcome == "wrong"


def test_the_repro_of_a_write_that_returns_nothing(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.linspace(1, 2, 8))

        def forward(self, x):
            self.seen.mul_(2)
            return x.tanh()

    def forgets(model):
        from copy import deepcopy

        return lambda *args: deepcopy(model)(*args)

    diagnosis = diagnose(Host(b=Counter()), inputs(), backend=forgets)
    assert blamed(diagnosis) == [("blocks.b.middle", ["aten.mul_"])] and diagnosis.repro.confirmed


def test_the_users_objects_come_back_unchanged():
    model, args = Host(b=Counting(), c=torch.sin), inputs()
    state, before = copy.deepcopy(model.state_dict()), args[0].clone()
    generator, threads = torch.get_rng_state(), torch.get_num_threads()
    assert locate(model, args, dtype="float16").outcome != "error"
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(args[0], before) and torch.equal(torch.get_rng_state(), generator)
    assert (model.blocks["b"].middle.history, torch.get_num_threads(), torch.is_grad_enabled()) == (
        [],
        threads,
        True,
    )


def test_it_works_after_this_process_has_used_its_threads():
    x = torch.randn(600, 600)
    (x @ x).tanh().sum()
    assert (
        diagnose(lambda x: (x @ x).tanh(), (x,), backend=lambda model: model, progress=False).outcome
        == "clean"
    )


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (Host(b=nn.Dropout()).train(), "random"),
        (Host(b=lambda x: x + np.random.random()), "random"),
        (Host(b=lambda x: x[..., :5]), "fails in eager"),
        (lambda x: None, "nothing to compare"),
    ],
)
def test_the_backend_is_not_blamed_for_the_model(model, said):
    found = locate(model)
    assert (found.outcome, found.culprits, found.exit_code) == ("error", [], 2)
    assert said in found.summary


def test_the_repro_holds_none_of_the_users_values(tmp_path):
    def backend(model, args):
        from torch.fx.experimental.proxy_tensor import make_fx

        return make_fx(model, {torch.ops.aten.embedding.default: lambda table, ids, *_: table[ids].flip(0)})(
            *args
        )

    model, ids = nn.Sequential(nn.Embedding(50000, 8), Host()), torch.tensor([[31337, 4242], [27182, 16180]])
    found = diagnose(model, (ids,), backend=backend, progress=False)
    found.save(tmp_path)
    assert (found.repro.confirmed, found.repro.values_file) == (True, None)
    shared = (tmp_path / "issue.md").read_text()
    assert found.repro.script.strip() in shared
    assert not any(
        word in shared for word in ["31337", "4242", "firstbad", "hosts", f"{model[0].weight.max():.3f}"]
    )


def test_values_that_alone_trigger_the_bug_go_in_their_own_file(tmp_path):
    def backend(model):
        return lambda x: model(torch.where(x == 0.123456, -x, x))

    x = torch.randn(5, 8)
    x[2, 3] = 0.123456
    found = diagnose(nn.Tanh(), (x,), backend=backend, progress=False)
    found.save(tmp_path)
    assert found.repro.values_file == "values.pt" and "Only your real values" in repr(found)
    assert run_repro(tmp_path) == 1
    (tmp_path / "values.pt").unlink()
    assert run_repro(tmp_path) == 125


HEALTHY = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: F.layer_norm(a, (8,)),
    lambda a, b: (a @ b.transpose(1, 2)).softmax(-1) @ b,
    lambda a, b: torch.where(a > b, a, b / 2),
    lambda a, b: torch.cat([a[..., 3:], b[..., :3]], -1),
    lambda a, b: a.clone().relu_() - b.mean(1, keepdim=True),
    lambda a, b: a.sort(-1).values,
]
FAULTY = {
    ("aten.sin",): lambda a, b: a.sin(),
    ("aten.cos", "aten.exp"): lambda a, b: fused(a),
    ("aten.erf",): lambda a, b: a.erf(),
}


class RandomGraph(nn.Module):
    def __init__(self, generator, fault=None):
        super().__init__()
        steps = generator.choices(HEALTHY, k=generator.randint(2, 7))
        steps[generator.randrange(len(steps))] = fault or steps[0]
        self.steps = [(step, generator.randint(0, at)) for at, step in enumerate(steps)]
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        values = [self.linear(x)]
        for step, other in self.steps:
            values.append(step(values[-1], values[other]))
        return x + values[-1]


@pytest.mark.parametrize("seed", range(12))
def test_planted_faults_in_random_graphs_are_found_and_none_is_invented(seed):
    def in_float64(model, args):
        wide = planted(copy.deepcopy(model).double(), [x.double() for x in args])
        return lambda *args: wide(*(x.double() for x in args)).float()

    generator = random.Random(seed)
    torch.manual_seed(seed)
    faults = {
        at: generator.choice(list(FAULTY))
        for at in sorted(generator.sample(range(4), generator.randint(1, 2)))
    }
    faulty = nn.Sequential(*(RandomGraph(generator, FAULTY.get(faults.get(at))) for at in range(4)))
    assert blamed(locate(faulty)) == [(str(at), list(ops)) for at, ops in faults.items()]
    healthy = nn.Sequential(*(RandomGraph(generator) for _ in range(4)))
    assert locate(healthy, backend=in_float64).outcome == "clean"


def test_a_tap_is_read_before_a_later_operation_overwrites_it():
    def middle(x):
        y = x.tanh().relu_()
        y += x
        return y.mul_(2).sin().add_(1)

    found = diagnose(Host(b=middle), inputs(), backend=planted, locate_only=True)
    assert blamed(found) == [("blocks.b", ["aten.sin"])]
    assert list(found.table.query("made > 1")["operation"]) == ["aten.sin"]


def test_a_search_that_dies_is_told_from_one_that_finds_nothing(monkeypatch):
    monkeypatch.setattr("firstbad.pipeline.compiled.write_repro", lambda *_: os.abort())

    def off_by_one(model):
        return lambda x: model(x) + 1

    diagnosis = diagnose(nn.ReLU(), (torch.randn(4),), backend=off_by_one)
    assert diagnosis.outcome == "wrong" and diagnosis.culprits
    assert diagnosis.notes[-1].startswith("The search ended early. The process died (SIGABRT)")


def test_every_operator_of_python_is_cut_and_written_into_a_repro(tmp_path):
    def operators(x):
        x, n = x.abs() + 1, (x * 4).abs().long() + 1
        x **= 2
        x //= 0.5
        x %= 7
        n <<= 1
        n ^= 5
        whole = (n >> 1) + (1 << n % 4) + (3 & n) + (n | 2) + ~n + 9 // (n + 1) + 9 % (n + 1)
        return (x**2 + 2**x + 2 / (+x + 1) - reversed(x) + abs(-x) + whole).sin()

    def backend(model, args):
        from torch.fx.experimental.proxy_tensor import make_fx

        graph = make_fx(model)(*args)
        needs = ("aten.pow_", "floor_divide_", "ilshift", "rshift", "pow.Scalar", "flip", "aten.sin")
        assert not all(name in graph.code for name in needs), "no kernel for this fusion"
        return graph

    found = diagnose(Host(b=operators), inputs(), backend=backend, progress=False)
    assert [each.module for each in found.culprits] == ["blocks.b"] and found.repro.confirmed
    assert "pow_(2)" in found.repro.script and "2 ** " in found.repro.script
