"""TensorRT with no GPU: real parsers and builders. TF32 is a stand-in, written apart from the product's."""

import importlib.util
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hosts import Host, blamed, inputs, run_repro
from torch import nn
from torch.overrides import TorchFunctionMode

from firstbad import diagnose, fusions
from firstbad.backends.inductor import Inductor
from firstbad.backends.tensorrt import ExportedToTensorRT, TensorRT
from firstbad.engines.edits import compute_in_float32, made_in
from firstbad.judge import expected
from firstbad.judge.expected import Expected
from firstbad.sweep.interpreter import gpu

builds = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="it has no wheel for this platform"
)
no_gpu = pytest.mark.skipif(bool(gpu()), reason="this is about a machine with none")


def short(x, truncate=False):
    mantissa, exponent = torch.frexp(x)
    return torch.ldexp((torch.trunc if truncate else torch.round)(mantissa * 2048) / 2048, exponent)


class Tf32(TorchFunctionMode):
    def __init__(self, truncate, lose_a_factor):
        super().__init__()
        self.truncate, self.lose_a_factor = truncate, lose_a_factor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            q, k, v = args
            root = q.shape[-1] ** -0.25
            scores = (
                short(q * root, self.truncate)
                @ short(k * (1 if self.lose_a_factor else root), self.truncate).mT
            )
            return short(scores.softmax(-1), self.truncate) @ short(v, self.truncate)
        if function in (F.linear, F.conv1d):
            args = (*(short(x, self.truncate or function is F.conv1d) for x in args[:2]), *args[2:])
        return function(*args, **(kwargs or {}))


def stand_in_engine(truncate=False, lose_a_factor=False, for_file=None):
    def run(model, *args):
        with Tf32(truncate, lose_a_factor), torch.no_grad():
            return model(*args)

    class StandIn(TensorRT):
        def build(self, model, **_):
            if for_file:
                return lambda feed: [run(for_file, *map(torch.from_numpy, feed.values())).numpy()]
            return lambda *args: run(model, *args)

        def needs(self):
            return []

        def warm_up(self):
            pass

    return StandIn()


class Attention(nn.Module):
    """The layer of the lost scale factor, whose error is only some ten times TF32's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.to_qkv, self.project = nn.Linear(384, 1152, bias=False), nn.Linear(384, 384)

    def forward(self, x):
        q, k, v = self.to_qkv(x).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        return self.project(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    model, path = Attention().eval(), tmp_path_factory.mktemp("tf32") / "attention.onnx"
    x = torch.rand(1, 1568, 384)
    torch.onnx.export(model, (x,), path, dynamo=True, opset_version=18)
    return model, x, path


@pytest.mark.parametrize("truncate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("lose_a_factor", "outcome"), [(False, "clean"), (True, "wrong")])
def test_the_verdict_holds_under_emulated_tf32(attention, truncate, lose_a_factor, outcome):
    model, x, path = attention
    of_the_model = diagnose(model, (x,), backend=stand_in_engine(truncate, lose_a_factor), locate_only=True)
    assert of_the_model.outcome == outcome and of_the_model.error > 1e-5
    assert blamed(of_the_model) == [("", ["aten.scaled_dot_product_attention"])] * lose_a_factor
    engine = stand_in_engine(truncate, lose_a_factor, for_file=model)
    assert diagnose(path, {"x": x.numpy()}, backend=engine, verdict_only=True).outcome == outcome


@pytest.mark.parametrize("seed", range(4))
def test_convolutions_small_outputs_and_near_ties_are_clean_under_emulated_tf32(seed):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.filters, self.host, self.head = nn.Conv1d(8, 8, 3), Host(), nn.Linear(8, 400)

        def forward(self, x):
            scores = self.head(self.host(self.filters(x.mT).mT))
            return scores, scores.argmax(-1), scores.mean()

    x = torch.randn(8, 300, 8, generator=torch.Generator().manual_seed(seed))
    assert diagnose(Classifier().eval(), (x,), backend=stand_in_engine(), locate_only=True).outcome == "clean"


@pytest.mark.parametrize(
    ("spoil", "outcome"),
    [
        (lambda model, x: stand_in_engine().build(model)(x), "clean"),
        (lambda model, x: stand_in_engine().build(model)(x) * 1.01, "wrong"),
        (lambda model, x: model(x) * 0.9998, "wrong"),  # no larger than TF32's error, but not its pattern
        (lambda model, x: model(x) + 1e-4 * x.flip(-1), "wrong"),
    ],
)
def test_a_callable_may_use_tf32_only_if_its_error_shows_it(spoil, outcome):
    found = diagnose(Host(), inputs(40), backend=lambda model: partial(spoil, model), verdict_only=True)
    assert (found.outcome, "TF32" in found.summary) == (outcome, outcome == "clean")


def test_a_compiler_on_a_gpu_may_use_tf32_where_torchs_flags_say_so():
    on_a_gpu = Expected({"output": SimpleNamespace(is_cuda=True)}, {})  # a stand-in for a CUDA tensor
    assert Inductor().yardstick(on_a_gpu).uses == expected.Tf32(products=False, convolutions=True)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert Inductor().yardstick(on_a_gpu) is on_a_gpu


def too_long_a_sort(x):
    return x.repeat(1, 1, 512).sort(dim=-1).values[..., :8]


@builds
@pytest.mark.slow
def test_a_builders_refusal_is_located_with_a_repro(tmp_path):
    diagnosis = diagnose(Host(c=too_long_a_sort), inputs(), backend="tensorrt")
    assert (diagnosis.outcome, diagnosis.stage) == ("crash", "builder")
    assert blamed(diagnosis) == [("blocks.c", ["aten.sort"])]
    diagnosis.save(tmp_path)
    assert run_repro(tmp_path) == 1
    script = tmp_path / "repro.py"
    script.write_text(script.read_text().replace("4096", "64"))
    assert run_repro(tmp_path) == 0


@builds
def test_a_parsers_refusal_in_a_file_blames_nothing_else(tmp_path):
    model = Host(b=lambda x: x.scatter_add(1, torch.zeros_like(x, dtype=torch.long), x))
    torch.onnx.export(model, inputs(), path := tmp_path / "model.onnx", dynamo=True)
    bare = onnx.load(path)
    del bare.graph.value_info[:]  # the pieces must then learn their types from a run
    onnx.save(bare, path)
    diagnosis = diagnose(path, backend="tensorrt")
    assert (blamed(diagnosis), diagnosis.stage) == ([("blocks.b", ["ScatterElements"])], "parser")
    assert "reduction" in diagnosis.repro.output and not any(
        "still fails" in each for each in diagnosis.notes
    )


@builds
@no_gpu
def test_a_model_that_only_builds_is_skipped_with_any_shapes():
    diagnosis = diagnose(Host(), [inputs(6), inputs(9)], backend="tensorrt", options={"level": 1})
    assert diagnosis.outcome == "skipped" and "The engine was built" in diagnosis.summary
    assert "right on ONNX Runtime" in diagnosis.notes[0]


@pytest.fixture(scope="module")
def exported_host(tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "host.onnx"
    torch.onnx.export(Host().half(), (inputs()[0].half(),), path, dynamo=True)
    return path


@builds
def test_the_fusion_view_follows_the_builder(exported_host):
    view = fusions(exported_host)
    assert {row["operation"] for row in view.rows} >= {"MatMul", "Tanh", "Add"}
    assert len(view.table) < len(view.rows) and "blocks.d.last" in view._repr_html_()


@builds
def test_the_edits_of_the_workarounds_build_and_keep_the_numbers(exported_host):
    feed, model = {"x": inputs()[0].half().numpy()}, ir.load(exported_host)
    guilty = made_in(model.graph, ["blocks.b", "blocks.d"])
    compute_in_float32(model.graph, guilty)
    onnx.checker.check_model(edited := ir.to_proto(model), full_check=True)
    assert {node.inputs[0].dtype.name for node in model.graph if node.op_type == "Tanh"} == {
        "FLOAT",
        "FLOAT16",
    }
    before, after = (
        onnxruntime.InferenceSession(x).run(None, feed)[0]
        for x in (exported_host, edited.SerializeToString())
    )
    np.testing.assert_allclose(after, before, atol=1e-2, strict=True)

    marked = TensorRT(marked=tuple(guilty[:1])).build(str(exported_host), calls=[feed])
    assert (marked.network.num_outputs, len(marked.outputs)) == (2, 1)
    assert TensorRT(precise=tuple(guilty)).build(str(exported_host), calls=[feed]).plan
    backend, args = ExportedToTensorRT(marked=("blocks.b",), precise=("blocks.c",)), (inputs()[0].half(),)
    assert backend.build(Host().half(), args=args, calls=[(args, {})]).engine.network.num_outputs > 1


@builds
@pytest.mark.parametrize(
    ("options", "said"),
    [({"levle": 0}, "Did you mean 'level'"), ({"level": 9}, "not 9"), ({"fp16": True}, "strongly typed")],
)
def test_bad_options_are_named(exported_host, options, said):
    diagnosis = diagnose(exported_host, backend="tensorrt", options=options)
    assert diagnosis.outcome == "error" and said in diagnosis.summary
