"""`firstbad diagnose model.onnx`"""

import base64
import io
import json
import runpy
import sys

import numpy as np
import onnx
import pytest
import torch
from conftest import results
from hosts import Host, blamed, inputs, run_repro

from firstbad import diagnose

SQUARE = (torch.randn(8, 8, generator=torch.Generator().manual_seed(0)),)


def export(path, model, args):
    torch.onnx.export(model, args, path, dynamo=True, verbose=False, input_names=["x"])
    return path


class OddNorm(torch.nn.Module):  # onnxruntime#30513
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        return x / (x.pow(2).mean(-1) + 1e-5).sqrt() * self.gain


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    export(folder / "norm.onnx", Host(c=OddNorm()), SQUARE)
    export(folder / "healthy.onnx", Host(), inputs())
    return folder


def test_an_optimisers_fault_is_found_without_torch(firstbad, files, tmp_path):
    (tmp_path / "no_torch").mkdir()
    (tmp_path / "no_torch/torch.py").write_text("raise SystemExit('torch was imported')")
    np.savez(tmp_path / "inputs.npz", x=SQUARE[0].numpy())
    done = firstbad(
        "diagnose", files / "norm.onnx", "--inputs", "inputs.npz", "--out", "out", PYTHONPATH="no_torch"
    )
    found = json.loads((tmp_path / "out/diagnosis.json").read_text())
    assert done.returncode == 1
    (culprit,) = found["culprits"]
    assert (culprit["module"], culprit["stage"]) == ("blocks.c.middle", "optimiser")
    assert culprit["ops"] == ["Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul"]
    assert "test_onnx_files.py:" in culprit["source"]
    assert "SimplifiedLayerNormFusion" in found["workaround"]["text"]
    assert run_repro(tmp_path / "out") == 1

    firstbad("new", "out", "norm")
    firstbad("run", "norm", "--env", sys.executable, "--out", "report")
    run = results(tmp_path / "report")["norm"]
    assert (run["outcome"], run["fix_verified"], run["package"]) == ("wrong", True, "onnxruntime")


def test_polygraphys_inputs_and_made_up_ones(files, tmp_path):
    buffer = io.BytesIO()
    np.save(buffer, inputs()[0].numpy())
    stored = {"x": {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}}
    (tmp_path / "inputs.json").write_text(json.dumps([stored, stored]), encoding="utf-8-sig")
    assert diagnose(files / "healthy.onnx", inputs=tmp_path / "inputs.json").outcome == "clean"
    assert "made up" in repr(diagnose(files / "healthy.onnx"))


@pytest.mark.parametrize(
    ("middle", "ops"),
    [
        (lambda x: x.tanh() * 1.01, ["Mul"]),
        (torch.sigmoid, ["Sigmoid"]),
        (lambda x: (x * 1.01).tanh(), ["Mul"]),
    ],
)
def test_a_reference_file_whose_names_have_shifted(files, tmp_path, middle, ops):
    path = export(tmp_path / "changed.onnx", Host(b=middle), inputs())
    found = diagnose(path, {"x": inputs()[0].numpy()}, reference=files / "healthy.onnx")
    assert (blamed(found), found.stage) == ([("blocks.b", ops)], "model file")
    assert found.repro.confirmed


def test_a_changed_weight_in_a_file_with_no_names(files, tmp_path):
    model = onnx.load(files / "healthy.onnx")
    for node in model.graph.node:
        node.name = ""
        del node.metadata_props[:]
    onnx.save(model, tmp_path / "reference.onnx")
    bias = next(each for each in model.graph.initializer if each.name == "blocks.c.first.bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 0.01, bias.name))
    onnx.save(model, tmp_path / "changed.onnx")
    found = diagnose(tmp_path / "changed.onnx", reference=tmp_path / "reference.onnx", locate_only=True)
    assert blamed(found) == [(None, ["Add"])]


@pytest.mark.parametrize(
    ("arrays", "said"),
    [
        ({"y": np.ones((2, 6, 8), "float32")}, "takes ['x']"),
        ({"x": np.ones((2, 6, 8))}, "is float64"),
        ({"x": np.ones((2, 8), "float32")}, "has shape [2, 8]"),
    ],
)
def test_inputs_that_do_not_fit(files, tmp_path, arrays, said):
    np.savez(tmp_path / "inputs.npz", **arrays)
    found = diagnose(files / "healthy.onnx", inputs=tmp_path / "inputs.npz")
    assert found.outcome == "error"
    assert said in found.summary


def test_a_damaged_file(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    assert "cannot be read as an ONNX model" in diagnose(tmp_path / "model.onnx").summary


class Branches(torch.nn.Module):
    def __init__(self, k_factor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (torch.nn.Linear(8, 8) for _ in range(3))
        self.k.weight.data *= k_factor

    def forward(self, x, shift):
        return {"mixed": (self.q(x) @ self.k(x + shift).mT).softmax(-1) @ self.v(x), "extra": x * 2}


def test_like_branches_are_paired_whatever_their_order(tmp_path):
    args = (*inputs(), torch.ones(8))
    model = onnx.load(export(tmp_path / "changed.onnx", Branches(1.1).eval(), args))
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    onnx.save(model, tmp_path / "changed.onnx")
    reference = export(tmp_path / "reference.onnx", Branches().eval(), args)
    assert blamed(diagnose(tmp_path / "changed.onnx", reference=reference, locate_only=True)) == [
        ("k", ["MatMul"])
    ]


@pytest.mark.parametrize(("k_factor", "culprits"), [(1.0, []), (1.1, [("k", ["MatMul"])])])
def test_a_colleagues_export_against_the_torch_model(tmp_path, k_factor, culprits):
    args, path = (*inputs(), torch.ones(8)), tmp_path / "theirs.onnx"
    torch.onnx.export(Branches(k_factor).eval(), args, path, dynamo=True, input_names=["x", "shift"])
    model = onnx.load(path)
    del model.graph.output[1:]
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, path)
    found = diagnose(path, {"shift": args[1], "x": args[0]}, reference=Branches().eval(), locate_only=True)
    assert (found.outcome, blamed(found)) == ("wrong" if culprits else "clean", culprits), found
    assert "returns no such output: output['extra']" in repr(found)


def test_an_exporters_fault_shows_against_the_torch_model(firstbad, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def build():\n"  # pytorch#105349: the exporter drops the divisor
        "    pool = torch.nn.AvgPool2d(2, divisor_override=3)\n"
        "    return torch.nn.Sequential(torch.nn.Tanh(), pool).eval(), (torch.randn(1, 2, 4, 4),)\n"
    )
    model, args = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    export(tmp_path / "model.onnx", model, args)
    done = firstbad("diagnose", "model.onnx", "--reference", "model.py", "--locate-only", "--out", "out")
    found = json.loads((tmp_path / "out/diagnosis.json").read_text())
    assert (done.returncode, [each["module"] for each in found["culprits"]]) == (1, ["1"])
