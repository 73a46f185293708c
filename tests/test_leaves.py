"""Each part of an output, and each write, is compared or named."""

import copy
import enum
import threading
from collections import deque, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from firstbad import diagnose

torch._dynamo.reset()
X = torch.linspace(1, 2, 8)
Mood = enum.Enum("Mood", "CALM CROSS")
Box, Crate = namedtuple("Box", "low high"), namedtuple("Crate", "high low")


class Parent:
    __slots__ = "__hidden"

    def __init__(self, value):
        self.__hidden = value


class Child(Parent):
    def __init__(self, hidden, shown):
        super().__init__(hidden)
        self.shown = shown


class Labelled(list):
    def __init__(self, items, label):
        super().__init__(items)
        self.label = label


@dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


def jagged(x, cut=3):
    return torch.nested.nested_tensor([x[:cut], x[cut:]], layout=torch.jagged)


def quantized(x, dtype=torch.qint8):
    return torch.quantize_per_tensor(x, 0.05, 0, dtype)


def verdict(model, backend, **options):
    return diagnose(model, (X,), backend=backend, verdict_only=True, progress=False, **options)


RIGHT_AND_WRONG = {
    "deque": (lambda x: deque([x, x]), lambda x: deque([x, x + 1])),
    "inherited slot": (lambda x: Child(x, x), lambda x: Child(x + 1, x)),
    "attribute of a list": (lambda x: Labelled([x], x), lambda x: Labelled([x], x + 1)),
    "enum": (lambda x: [x, Mood.CALM], lambda x: [x, Mood.CROSS]),
    "set": (lambda x: [x, frozenset("ab")], lambda x: [x, frozenset("ac")]),
    "bytes": (lambda x: [x, bytearray(b"on")], lambda x: [x, bytearray(b"no")]),
    "dtype": (lambda x: [x, torch.int8], lambda x: [x, torch.uint8]),
    "generator": (lambda x: (x + at for at in (0, 1)), lambda x: (x + at for at in (0, 2))),
    "moved None": (lambda x: (x, None), lambda x: (None, x)),
    "dropped None": (lambda x: (x, None), lambda x: (x,)),
    "renamed key": (lambda x: {"boxes": x}, lambda x: {"scores": x}),
    "renamed field": (lambda x: Box(x, -x), lambda x: Crate(x, -x)),
    "dropped number": (lambda x: (x, 3), lambda x: (x,)),
    "number dropped in flattening": (lambda x: {"y": x, "count": 3}, lambda x: [x]),
    "jagged values": (jagged, lambda x: jagged(x + 1)),
    "jagged lengths": (jagged, lambda x: jagged(x, 4)),
    "strided nested": (
        lambda x: torch.nested.as_nested_tensor([x]),
        lambda x: torch.nested.as_nested_tensor([-x]),
    ),
    "quantized values": (quantized, lambda x: quantized(x + 1)),
    "quantized dtype": (quantized, lambda x: quantized(x, torch.quint8)),
}


@pytest.mark.parametrize("kind", RIGHT_AND_WRONG)
def test_a_spoilt_part_is_wrong_and_its_twin_is_clean(kind):
    right, wrong = RIGHT_AND_WRONG[kind]
    healthy, spoilt = verdict(right, lambda model: model), verdict(right, lambda _: wrong)
    assert (healthy.outcome, spoilt.outcome) == ("clean", "wrong"), (healthy, spoilt)


def test_a_backend_may_flatten_an_output_or_give_its_fields_as_a_dict():
    flat = verdict(lambda x: {"a": x, "b": (None, -x)}, lambda _: lambda x: [x, -x])
    assert flat.outcome == "clean" and "no such part: output['b'][0]" in repr(flat)
    assert verdict(lambda x: Pair(x, -x), lambda _: lambda x: {"low": x, "high": -x}).outcome == "clean"


def test_what_cannot_be_compared_is_named():
    found = verdict(lambda x: (x, threading.Lock()), lambda model: model)
    assert found.outcome == "clean" and "cannot be read: output[1] (a lock)" in repr(found)
    assert verdict(lambda x: [threading.Lock(), None], lambda model: model).outcome == "error"


def test_a_constant_that_onnx_leaves_out_is_named():
    found = verdict(lambda x: {"y": x.sin(), "none": None}, "onnxruntime")
    assert found.outcome == "clean" and "no such part: output['none']" in repr(found)


@pytest.mark.parametrize("name", ["running_mean", "bias"])
def test_a_write_that_only_the_backend_makes_is_wrong(name):
    def scribbling(model):
        def run(x):
            result = model(x)
            getattr(model[1], name).data.add_(1)
            return result

        return run

    model = nn.Sequential(nn.Unflatten(0, (2, 4)), nn.BatchNorm1d(4)).eval()
    found = verdict(model, scribbling)
    assert found.outcome == "wrong" and f"a write to model.1.{name}" in found.summary
    assert verdict(model, copy.deepcopy).outcome == "clean"
