"""Real bugs of the real backends, as they are on the workbench's releases."""

import json

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from hosts import Host, blamed, inputs, run_repro
from torch import nn

from firstbad import Diagnosis, diagnose

torch._dynamo.reset()
MODEL_FILE = f"""
import sys
import torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from hosts import Host, inputs

def smallest_code(x):  # pytorch#191499
    codes = ((x @ torch.eye(8, 20)).sigmoid() * 200 + 20).to(torch.uint8)
    return x + codes.amin(-1, keepdim=True) / 64

def build():
    return Host(c=smallest_code), inputs()

def healthy():
    return Host(), dict(x=inputs()[0])

def nothing():
    return Host()

def misfit():
    return Host(), (torch.ones(3),)
"""


def pool(x):  # pytorch#105349
    return F.avg_pool2d(x, 3, stride=1, padding=1, divisor_override=2)


@pytest.fixture
def model_file(tmp_path):
    path = tmp_path / "my model.py"
    path.write_text(MODEL_FILE)
    return path


def test_inductor_from_the_command_line_to_a_new_investigation(firstbad, model_file, tmp_path):
    done = firstbad("diagnose", model_file, "--out", "found")
    stored = json.loads((tmp_path / "found/diagnosis.json").read_text())
    assert (done.returncode, stored["format"], stored["outcome"]) == (1, 1, "wrong")
    (culprit,) = stored["culprits"]
    assert (culprit["module"], culprit["ops"], culprit["source"]) == (
        "blocks.c",
        ["aten.amin"],
        "my model.py:9",
    )
    assert (stored["stage"], stored["workaround"]["verified"]) == ("code generation", True)
    assert "model.blocks.c.forward = torch.compiler.disable" in stored["workaround"]["text"]
    assert Diagnosis.load(tmp_path / "found").repro.confirmed

    script = tmp_path / "found/repro.py"
    text = script.read_text()
    for stand_in, status in [("model", 0), ("1 / 0", 125), ("torch.compile(model)", 1)]:
        script.write_text(text.replace("return torch.compile(model)", f"return {stand_in}"))
        assert run_repro(script.parent) == status

    assert firstbad("new", "found", "amin").returncode == 0
    assert firstbad("new", "found", "amin").returncode == 2
    assert "amin(" in (tmp_path / "notebooks/amin.ipynb").read_text()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.py"], "There is no file absent.py"),
        (["my model.py:healty"], "Did you mean 'healthy'"),
        (["my model.py:nothing"], "must return (model, inputs)"),
        (["my model.py:misfit"], "check that the inputs fit"),
        (["my model.py", "--backend", "onnx"], "no backend 'onnx'"),
        (["my model.py", "--dtype", "half"], "no dtype 'half'"),
        (["model.txt"], "is not a MODEL"),
    ],
)
def test_bad_input_is_named(firstbad, model_file, arguments, said):
    done = firstbad("diagnose", *arguments)
    assert done.returncode == 2
    assert said in done.stderr


def test_a_compiler_that_is_switched_off_is_never_clean(firstbad, model_file):
    done = firstbad("diagnose", "my model.py:healthy", TORCHDYNAMO_DISABLE="1")
    assert done.returncode == 2
    assert "compiled nothing" in done.stderr


class Awkward(nn.Module):
    """Keywords, nesting, a dynamic length and a write to a buffer."""

    def __init__(self):
        super().__init__()
        self.host = Host()
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, pair, *, extra, scale=1.0):
        self.seen.add_(pair[0].mean((0, 1)))
        y = self.host(pair[0] + pair[1]) * scale + extra["bias"] + self.seen
        return {"y": y, "more": [y.argmax(-1), None, (y.view(2, y.shape[1] * 8),)]}


@pytest.mark.parametrize("backend", ["inductor", "export", "onnxruntime"])
def test_an_awkward_but_healthy_model_is_clean(backend):
    calls = [{"pair": inputs(n) * 2, "extra": {"bias": torch.ones(8)}, "scale": 0.5} for n in (5, 7)]
    found = diagnose(Awkward().eval(), calls, backend=backend, progress=False)
    assert found.outcome == "clean", found


def test_export_stops_at_a_branch_on_a_value():
    found = diagnose(Host(b=lambda x: x if x.max() > 9 else -x), inputs(), backend="export", progress=False)
    assert (found.outcome, blamed(found), found.stage) == ("crash", [("blocks.b", ["aten.item"])], "tracing")
    assert (found.repro.confirmed, found.workaround) == (True, None)
    assert "No workaround was found." in found.notes


def test_a_saved_program_keeps_its_modules_and_lines(tmp_path):
    torch.export.save(torch.export.export(Host(d=pool), inputs()), tmp_path / "model.pt2")
    found = diagnose(tmp_path / "model.pt2", backend="onnxruntime", progress=False)
    assert (blamed(found), found.stage) == ([("blocks.d", ["aten.avg_pool2d"])], "exporter")
    assert "hosts.py:" in found.culprits[0].source
    assert found.repro.confirmed


def test_a_size_that_the_exporter_bakes_in_shows_on_the_second_shape():
    def summarise(x):  # pytorch#74034
        rows = x.reshape(x.shape[0] * x.shape[1], 8).t()
        return x + F.adaptive_avg_pool1d(rows[None], 4).sum(-1)

    found = diagnose(Host(b=summarise), [inputs(8), inputs(9)], backend="onnxruntime", locate_only=True)
    assert blamed(found) == [("blocks.b", ["aten.adaptive_avg_pool1d"])]
    assert "call 2" in found.summary


@pytest.mark.parametrize("family", ["Bert", "T5", "ViT", "Wav2Vec2"])
def test_a_saved_hugging_face_folder_gets_inputs_of_its_kind(family, tmp_path):
    import transformers

    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    sizes = {"d_model": 32, "d_ff": 32, "num_layers": 1, "vocab_size": 99} if family == "T5" else small
    transformers.AutoModel.from_config(getattr(transformers, f"{family}Config")(**sizes)).save_pretrained(
        tmp_path
    )
    found = diagnose(tmp_path, backend=lambda model: model, progress=False)
    assert found.outcome == "clean", found


def only_in_eager(guard):
    def middle(x):
        if not guard(x) and (x > 1e6).any():  # no export could take this branch on a value
            raise ValueError("too large")
        return x.tanh()

    return middle


@pytest.mark.parametrize(
    "guard",
    [lambda _: torch.compiler.is_compiling(), lambda x: type(x) is not torch.Tensor],
    ids=["flag", "type"],
)
def test_code_that_no_tracer_runs_is_not_blamed(guard):
    model = Host(a=only_in_eager(guard), d=pool)
    found = diagnose(model, inputs(), backend="onnxruntime", locate_only=True)
    assert blamed(found) == [("blocks.d", ["aten.avg_pool2d"])]


def test_a_repro_carries_the_compilers_settings():
    from torch._inductor import config

    with config.patch({"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"}):
        found = diagnose(lambda x: x.abs().log1p(), inputs())
    assert blamed(found) == [("", ["aten.log1p"])]
    assert found.repro.confirmed
    assert found.repro.script.count(".config.") == 1


def test_a_new_backend_is_one_new_file(tmp_path, monkeypatch):
    from firstbad import backends

    (tmp_path / "mine.py").write_text(
        "from firstbad.search.contracts import Backend\n"
        "from firstbad.search.recipe import Recipe\n"
        "class FOR_MODELS(Backend):\n"
        "    name = title = 'mine'\n"
        "    def recipe(self, _):\n"
        "        return Recipe('hosts.planted(model, args)', [], ['import hosts'], [], ['args'])\n"
    )
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path)])
    found = diagnose(Host(b=torch.sin), inputs(), backend="mine", locate_only=True)
    assert blamed(found) == [("blocks.b", ["aten.sin"])]
