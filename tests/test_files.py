"""Files as users have them."""

import zipfile

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

from firstbad import diagnose
from firstbad.errors import EXTRAS, SetupError, not_installed
from firstbad.models.inputs import read_inputs
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.unoptimised import Jitter, Unoptimised

X, Y = torch.arange(6.0).view(2, 3), torch.tensor([1, 2])
WRITERS = {
    "one.npy": (lambda path: np.save(path, X.numpy()), (X,)),
    "big-endian.npy": (lambda path: np.save(path, X.numpy().astype(">f4")), (X,)),
    "by position.npz": (lambda path: np.savez(path, X.numpy(), Y.numpy()), (X, Y)),
    "naïve.npz": (lambda path: np.savez_compressed(path, x=X.numpy(), y=Y.numpy()), {"x": X, "y": Y}),
    "named.safetensors": (lambda path: safetensors.torch.save_file({"x": X, "y": Y}, path), {"x": X, "y": Y}),
    "one.pt": (lambda path: torch.save(X, path), (X,)),
    "list.PT": (lambda path: torch.save([X, Y], path), (X, Y)),
    "calls.pth": (lambda path: torch.save([{"x": X}], path), {"x": X}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_inputs(tmp_path, name):
    write, expected = WRITERS[name]
    write(tmp_path / name)
    torch.testing.assert_close(read_inputs(tmp_path / name, as_torch=True), [expected])
    as_arrays = torch.utils._pytree.tree_map(lambda tensor: tensor.numpy(), [expected])
    torch.testing.assert_close(read_inputs(tmp_path / name, as_torch=False), as_arrays)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("name", ["inputs.pt", "inputs.npy"])
def test_no_code_in_a_file_of_inputs_is_run(tmp_path, name):
    payload = Payload(tmp_path / "ran")
    torch.save(payload, tmp_path / "inputs.pt")
    np.save(tmp_path / "inputs.npy", np.array([payload]))
    with pytest.raises(SetupError, match=f"{name} cannot be read as inputs"):
        read_inputs(tmp_path / name, as_torch=True)
    assert not (tmp_path / "ran").exists()


def test_sizes_past_the_limits_are_refused_unread(tmp_path):
    for name in ("huge.npy", "huge.onnx"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(2**34 + 1)
    with zipfile.ZipFile(tmp_path / "packed.npz", "w") as archive:
        archive.writestr("x.npy", "")
        archive.filelist[0].file_size = 2**35
    for name in ("huge.npy", "packed.npz"):
        with pytest.raises(SetupError, match="the limit is 17,179,869,184"):
            read_inputs(tmp_path / name, as_torch=False)
    assert "external data" in diagnose(tmp_path / "huge.onnx").summary
    assert "1,001 calls" in diagnose(torch.sin, [(X,)] * 1001).summary


def test_a_model_file_in_a_package_with_an_awkward_path(tmp_path):
    package = tmp_path / "mes modèles" / "zoo" / "nets"
    package.mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    (package.parent / "parts.py").write_text("import torch\nnet = torch.nn.Linear(3, 3)")
    (package / "sizes.py").write_text("N = 3")
    source = "import torch, sizes\r\nfrom ..parts import net\r\ndef build(): return net, torch.ones(sizes.N)"
    (package / "small.py").write_bytes(source.encode("utf-8-sig"))
    assert diagnose(package / "small.py", backend=lambda model: model).outcome == "clean"


def deep_file(path, gain=1.0, dtype=np.float32):
    """An embedding and large matrices alone, so that no small weight or input is there to be moved."""
    generator, nodes = np.random.default_rng(0), [helper.make_node("Gather", ["table", "ids"], ["h0"])]
    weights = {"table": generator.normal(size=(300, 320)), "gain": np.array(gain)}
    for at in range(6):
        weights[f"w{at}"] = generator.normal(size=(320, 320)) / 12
        nodes.append(helper.make_node("MatMul", [f"h{at}", f"w{at}"], [f"m{at}"]))
        nodes.append(
            helper.make_node(*(("Mul", ["m3", "gain"]) if at == 3 else ("Tanh", [f"m{at}"])), [f"h{at + 1}"])
        )
    graph = helper.make_graph(
        nodes,
        "deep",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [4])],
        [helper.make_tensor_value_info("h6", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [4, 320])],
        [numpy_helper.from_array(array.astype(dtype), name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.weights")
    return path


def test_external_data_and_unnamed_nodes(tmp_path):
    (folder := tmp_path / "deux modèles").mkdir()
    reference, faulty = deep_file(folder / "à.onnx"), deep_file(folder / "b c.onnx", gain=1.001)
    np.save(folder / "ids.npy", np.array([5, 7, 11, 299]))
    found = diagnose(faulty, reference=reference, inputs=folder / "ids.npy", locate_only=True)
    assert [(each.module, each.ops) for each in found.culprits] == [(None, ["Mul"])]
    assert diagnose(reference, (torch.tensor([5, 7, 11, 299]),)).outcome == "clean"
    (folder / "à.onnx.weights").unlink()
    assert "keeps its weights in à.onnx.weights" in diagnose(reference).summary


def test_rounding_is_measured_without_moving_the_large_weights(tmp_path):
    feed = {"ids": np.array([5, 7, 11, 299])}
    single = Unoptimised(Net.load(deep_file(tmp_path / "single.onnx")))
    exact = Unoptimised(Net.load(deep_file(tmp_path / "double.onnx", dtype=np.float64))).run(feed)["h6"]
    plain, moved = single.run(feed)["h6"], single.run(feed, Jitter(1))["h6"]
    assert 0.5 < (moved - plain).std() / (exact - plain).std() < 3


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    import tomllib

    from conftest import ROOT
    from packaging.requirements import Requirement

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        extra: " ".join(name for line in lines if (name := Requirement(line).name) != "firstbad")
        for extra, lines in project["optional-dependencies"].items()
        if extra != "workbench"
    }
    assert declared == EXTRAS
    monkeypatch.setattr("firstbad.errors.find_spec", lambda name: name == "torch")
    assert not_installed("torch") == ""
    assert not_installed("torch", "onnx_ir").endswith(
        "firstbad[onnx]. Run `pip install onnx ml-dtypes onnx-ir onnxscript onnxruntime`."
    )
    mine = torch.__version__.partition("+")[0]
    assert not_installed("torch_tensorrt").endswith(f"`pip install torch-tensorrt torch=={mine}`.")


def test_init_writes_a_workbook_and_replaces_nothing(firstbad, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert firstbad("init", ".").returncode == firstbad("init", ".").returncode == 0
    assert len(list(tmp_path.glob("notebooks/*.ipynb"))) == 8
    assert (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "data/environments.toml").write_text(
        '[environments]\nmine = { requirements = "torch==2.6.0" }'
    )
    assert "mine" in firstbad("envs").stdout
    assert "exists and differs" in firstbad("init", ".").stderr


def test_inductors_headers_are_kept_for_the_next_diagnosis(firstbad, tmp_path):
    (tmp_path / "model.py").write_text(
        "import pathlib, torch\n"
        "def where(x):\n"
        "    from torch._inductor import codecache\n"
        "    pathlib.Path('headers').write_text(codecache._HEADER_DIR)\n"
        "    raise ValueError\n"
        "def build():\n"
        "    return where, (torch.ones(1),)\n"
    )
    firstbad("diagnose", "model.py", TMPDIR=str(tmp_path))
    assert (tmp_path / (tmp_path / "headers").read_text()).parent.parent == tmp_path
