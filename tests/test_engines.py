"""The engine code with no GPU: real parsers, builders and Polygraphy, and stand-ins that say so."""

import ast
import base64
import importlib.util
import io
import json
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hosts import Apply, Host, blamed, inputs

from firstbad import diagnose
from firstbad.backends.onnx_runtime import OnnxExport
from firstbad.backends.tensorrt import ExportedToTensorRT
from firstbad.backends.torch_tensorrt import TorchTensorRT
from firstbad.engines import dynamo, engine, rewrites
from firstbad.engines.exported import OnTensorRT
from firstbad.judge.expected import Expected
from firstbad.models.inputs import beside, read_inputs
from firstbad.search.recipe import Form, Recipe
from firstbad.sweep.interpreter import gpu

builds = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx"), reason="it has no wheel here")
PICKS = torch.tensor([0, 2, 1, 0, 3, 3])
REFUSED = {
    "aten.sort": lambda x: x.repeat(1, 1, 500).cumsum(-1).sort(descending=True).values,
    "aten.scatter_add": lambda x: x.scatter_add(-2, PICKS[None, :, None].expand(1, 6, 5), x),
    "aten.scatter_reduce": lambda x: sum(
        x.scatter_reduce(1, PICKS[:, None].expand_as(x), x * 2, how, include_self=how != "amax")
        for how in ("amax", "mean", "prod")
    ),
    "aten.index_add": lambda x: x.index_add(1, PICKS, x, alpha=2),
    "aten.index_put": lambda x: x[0].index_put((PICKS,), x[1], accumulate=True),
    "aten.col2im": lambda x: F.fold(x.mT, (4, 6), 2, stride=2),
    "aten.fft_rfft": lambda x: torch.fft.rfft(x, dim=1, norm="ortho").abs(),
    "aten.fft_irfft": lambda x: torch.fft.irfft(torch.complex(x, x.cos()), 13),
    "aten._upsample_bilinear2d_aa": lambda x: F.interpolate(x[None], (4, 3), mode="bilinear", antialias=True),
}


@builds
def test_each_rewrite_builds_and_keeps_the_numbers():
    model, args = Apply(lambda x: [each(x) for each in REFUSED.values()]).eval(), inputs()
    backend = ExportedToTensorRT(export=OnnxExport(rewritten=tuple(REFUSED)))
    found = diagnose(model, args, backend=backend.without_the_engine(), verdict_only=True)
    assert found.outcome == "clean", found
    assert backend.build(model, args=args, calls=[(args, {})]).engine.plan


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        torch.arange(5000) + 1_700_000_000,
        torch.arange(5000).to(torch.uint8),
        torch.tensor([-torch.inf, torch.finfo().min, 0, torch.finfo().max, torch.inf]).repeat(1000),
    ],
)
def test_the_rewritten_sort_is_exact_at_the_ends_of_a_dtype(values, descending):
    x = values[torch.randperm(5000, generator=torch.Generator().manual_seed(0))].expand(2, -1).T
    found, indices = rewrites.sort(x, 0, descending)
    assert torch.equal(found, x.sort(0, descending).values)
    assert sorted(indices[:, 1].tolist()) == list(range(5000))


def test_the_rewritten_mean_of_integers_rounds_down():
    given = torch.zeros(4, dtype=torch.long), 0, torch.tensor([0, 0, 1]), torch.tensor([-1, -2, 3]), "mean"
    assert rewrites.scatter_reduce(*given, False).tolist() == [-2, 3, 0, 0]


@builds
@pytest.mark.skipif(bool(gpu()), reason="this is about a machine with none")
def test_a_refusal_gets_a_short_workaround_that_says_what_is_proven():
    found = diagnose(Host(b=lambda x: x.index_add(1, PICKS, x)), inputs(), backend="tensorrt")
    assert (blamed(found), found.stage) == ([("blocks.b", ["aten.index_add"])], "parser")
    assert found.workaround.summary == "Rewrite aten.index_add with other operations."
    assert not found.workaround.verified and "right on ONNX Runtime" in repr(found)
    assert len(found.workaround.text.splitlines()) < 35
    assert found.repro.confirmed and "firstbad" not in found.repro.script


@pytest.mark.parametrize(
    "backend", [ExportedToTensorRT(precise=("a",), stop_after="builder"), TorchTensorRT()]
)
def test_a_script_stands_alone(backend):
    imports = [
        x
        for x in ast.walk(ast.parse("\n".join(backend.recipe(Form(True)).standing_alone())))
        if isinstance(x, ast.ImportFrom)
    ]
    assert imports and not [each for each in imports if "firstbad" in each.module]


@builds
def test_bfloat16_and_strided_values_pass_through_polygraphys_runner():
    """A stand-in for the GPU, which doubles its input. The base class and the parser are real."""
    x = torch.randn(3, 5).bfloat16().T
    built = OnTensorRT(torch.onnx.export(Apply(lambda x: x * 2).eval(), (x,), dynamo=True))
    engine.load_runner("tensorrt_rtx")
    from polygraphy.backend.base import BaseRunner
    from polygraphy.common import FormattedArray

    class Doubling(BaseRunner):
        engine = SimpleNamespace(get_tensor_dtype=lambda name: built.engine.trt.bfloat16)

        def infer_impl(self, feed, return_raw_buffers):
            (given,) = feed.values()
            doubled = (given.array.view(ml_dtypes.bfloat16) * 2).astype(ml_dtypes.bfloat16).view(np.uint8)
            return {built.engine.outputs[0]: FormattedArray(doubled, given.shape)}

    with Doubling(prefix="stand-in") as runner:
        built.engine.run = lambda _, feed: built.engine.infer(runner, feed)
        assert torch.equal(built(x)[0], x * 2)


@builds
def test_polygraphy_finds_the_cuda_runtime_that_pip_installed():
    engine.load_runner("tensorrt_rtx")
    from polygraphy import cuda

    assert cuda.wrapper().handle.cudaStreamCreate


@builds
def test_a_builder_that_refuses_the_gpu_blames_nobody(tmp_path):
    """The refusal is a stand-in, in the real builder's words."""
    built = OnTensorRT(torch.onnx.export(Host(), inputs(), dynamo=True)).engine
    real = built.builder
    built.builder = SimpleNamespace(
        create_builder_config=real.create_builder_config,
        create_optimization_profile=real.create_optimization_profile,
        build_serialized_network=lambda *_: built.logger.errors.append("Target GPU SM 70 is not supported"),
    )
    with pytest.raises(engine.NotRun, match="does not support this GPU"):
        built.build([{"x": inputs()[0].numpy()}])


def test_a_backend_that_fails_on_anything_is_an_error():
    class Broken(ExportedToTensorRT):
        def recipe(self, form):
            return Recipe("None", ["raise RuntimeError('libnvinfer is damaged')"])

    found = diagnose(Host(), inputs(), backend=Broken())
    assert (found.outcome, found.culprits) == ("error", []) and "libnvinfer is damaged" in found.summary


class TorchTensorRTModule(torch.nn.Identity):
    """A stand-in for the bare engine that require_full_compilation gives."""


@pytest.fixture
def torch_tensorrt(monkeypatch):
    """A stand-in with the signature of release 2.15. The meta device stands in for the GPU."""
    seen = {}

    def compile(program, arg_inputs, kwarg_inputs, **settings):
        seen.update(program=program.run_decompositions({}), inputs=arg_inputs)
        return TorchTensorRTModule()

    monkeypatch.setitem(
        sys.modules, "torch_tensorrt", SimpleNamespace(dynamo=SimpleNamespace(compile=compile))
    )
    monkeypatch.setattr(dynamo, "gpu_for", lambda home: torch.device("meta"))
    return seen


def test_torch_tensorrt_gets_bounded_contiguous_inputs_and_nothing_on_the_cpu(torch_tensorrt):
    model = Host(a=lambda x: x + torch.ones(8, device="cpu"))
    calls = [((x.mT.contiguous().mT,), {}) for (x,) in (inputs(6), inputs(40))]
    program = torch.export.export(model, calls[0][0], dynamic_shapes=({1: torch.export.Dim.AUTO},))
    compiled = dynamo.compile_for_gpu(program, calls)
    nodes = list(torch_tensorrt["program"].graph.nodes)
    assert {str(node.kwargs["device"]) for node in nodes if node.kwargs.get("device")} == {"meta"}
    size = next(node for node in nodes if node.name == "x").meta["val"].shape[1]
    assert size.node.shape_env.bound_sympy(size.node.expr).upper == 41
    assert torch_tensorrt["inputs"][0].is_contiguous() and all(x.is_cpu for x in model.parameters())
    assert TorchTensorRT().remarks(compiled) == ["TensorRT ran 1 part. Left to torch: nothing."]


@pytest.mark.parametrize(
    ("options", "is_honoured", "dtype"),
    [
        ({"enabled_precisions": {torch.float16}}, False, None),
        ({"enabled_precisions": "float16"}, True, "float16"),
        ({"enable_autocast": True, "autocast_low_precision_type": "torch.bfloat16"}, False, "bfloat16"),
        ({"enable_autocast": True}, False, None),
    ],
)
def test_the_verdict_is_relaxed_only_for_a_setting_that_takes_effect(
    torch_tensorrt, options, is_honoured, dtype
):
    if is_honoured:
        sys.modules["torch_tensorrt"].dynamo.compile = lambda enabled_precisions: None
    assert getattr(TorchTensorRT(options).yardstick(Expected({}, {})), "dtype", None) == dtype


def test_a_failed_import_of_torch_tensorrt_blames_nobody(torch_tensorrt, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    with pytest.raises(dynamo.NotRun, match="cannot be imported"):
        dynamo.compile_for_gpu(torch.export.export(Host(), inputs()))


def test_inputs_from_a_file_go_to_the_models_device(tmp_path):
    torch.save(torch.ones(2).bfloat16(), stored := io.BytesIO())
    entry = {"tensor": base64.b64encode(stored.getvalue()).decode(), "polygraphy_class": "Tensor"}
    (tmp_path / "inputs.json").write_text(json.dumps([{"x": entry}]))
    calls = read_inputs(tmp_path / "inputs.json", as_torch=True)
    assert calls[0]["x"].tolist() == [1, 1] and beside(Host(), None, calls)[0]["x"].is_cpu
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):  # a stand-in for a GPU
        assert beside(Host(), (torch.empty(1, device="cuda"),), calls)[0]["x"].is_cuda
