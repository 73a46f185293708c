"""What a call leaves behind: in the model, in its inputs and in earlier outputs."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from firstbad import diagnose

X, Y = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
TOTAL = torch.zeros(8)


def outcome(model, args=(X,), **options):
    return diagnose(model, args, verdict_only=True, progress=False, **options).outcome


def itself(model):
    return model


class Keeping(nn.Module):
    def __init__(self, step, kept):
        super().__init__()
        self.step, self.kept = step, kept

    def forward(self, x):
        return self.step(self, x)


def in_a_list(self, x):
    self.kept[0] = (x + self.kept[0]).tanh()
    return self.kept[0] * 2


def attends_to_the_past(self, x):
    self.kept.keys = keys = torch.cat([self.kept.keys, x])
    return (x @ keys.T / 8).softmax(-1) @ keys


@pytest.mark.parametrize(
    ("backend", "expected"), [("export", "wrong"), ("onnxruntime", "wrong"), (itself, "clean")]
)
@pytest.mark.parametrize(
    ("step", "kept"), [(in_a_list, [X * 0]), (attends_to_the_past, SimpleNamespace(keys=X[:0]))]
)
def test_a_tensor_in_a_container_is_state(step, kept, backend, expected):
    assert outcome(Keeping(step, kept), backend=backend) == expected


def test_a_global_tensor_and_a_numpy_array_are_put_back():
    class Counting(nn.Module):
        def forward(self, x):
            self.count += 1
            return x * float(self.count[0]) + TOTAL.add_(1)

    model = Counting()
    model.count = np.zeros(1)
    assert outcome(model, backend=itself) == "clean"


def keeps_its_attention(self, x):
    self.kept = x.softmax(-1)
    return self.kept * 2


def makes_a_table_once(self, x):
    if self.kept is None:
        self.kept = torch.arange(8.0).cos()
    return x * self.kept


def adds_up(self, x):
    self.kept = x if self.kept is None else self.kept + x
    return self.kept * 2


@pytest.mark.parametrize(
    ("step", "expected"), [(keeps_its_attention, "clean"), (makes_a_table_once, "clean"), (adds_up, "wrong")]
)
def test_an_exports_attributes_are_judged_by_the_next_call(step, expected):
    assert outcome(Keeping(step, None), backend="export") == expected


@pytest.mark.parametrize(("backend", "expected"), [("export", "wrong"), (itself, "clean")])
def test_a_write_to_a_number_in_an_input(backend, expected):
    def step(x, state):
        state["position"] += 1
        return x * 2

    assert outcome(step, (X, {"position": 1}), backend=backend) == expected


@pytest.mark.parametrize(("fill", "expected"), [(0, "wrong"), (1, "clean")])
def test_a_write_to_a_numpy_input(fill, expected):
    def backend(model):
        return lambda x, scale: (model(x, scale), scale.fill(fill))[0]

    assert outcome(lambda x, scale: x * scale.sum(), (X, np.ones(3)), backend=backend) == expected


@pytest.mark.parametrize(("model_too", "expected"), [(False, "wrong"), (True, "clean")])
def test_an_output_that_the_next_call_overwrites(model_too, expected):
    def reusing(model):
        buffer = torch.empty_like(X)
        return lambda x: buffer.copy_(model(x))

    model = reusing(torch.sin) if model_too else torch.sin
    assert outcome(model, [(X,), (Y,)], backend=reusing) == expected


@pytest.mark.parametrize(("axes", "expected"), [([0], "wrong"), ([1], "wrong"), ([], "clean")])
def test_a_weight_whose_values_change_places(axes, expected):
    def backend(model):
        return lambda x: (model(x), model.weight.copy_(model.weight.flip(axes)))[0]

    assert outcome(nn.Linear(8, 8), backend=backend) == expected


@pytest.mark.parametrize(("backend", "expected"), [("export", "wrong"), (itself, "clean")])
def test_pythons_random_numbers_are_the_same_on_both_sides(backend, expected):
    assert outcome(lambda x: x * random.random(), backend=backend) == expected
