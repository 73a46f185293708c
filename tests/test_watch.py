"""An unmodified program: `firstbad watch`, the `with` block, and `assert_clean` for a test suite."""

import itertools
import json
import signal
import subprocess
import sys

import pytest
import torch
from hosts import Apply, Host, blamed, inputs, planted, run_repro
from torch import nn

from firstbad import assert_clean, diagnose, watch

X = torch.linspace(1, 2, 8)
SCRIPT = """import os, sys
assert not {"torch", "numpy", "matplotlib"} & set(sys.modules)
import torch
from neighbour import ROWS

class Pool(torch.nn.Module):  # pytorch#105349
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 3, divisor_override=2)

if __name__ == "__main__":
    print(sys.argv[1:], torch.compile(torch.nn.Tanh(), backend="eager")(torch.zeros(ROWS)).shape)
    os.chdir("program")
    torch.onnx.export(Pool().eval(), (torch.randn(1, 6, 6),), "pool.onnx", verbose=False)
"""


def doubling(gm, example_inputs):
    return lambda *args: [each * 2 for each in gm(*args)]


def faithful(gm, example_inputs):
    return gm


def outcomes(watched):
    return [(each.backend, each.outcome) for each in watched.diagnoses]


def test_a_script_runs_as_it_would_and_each_model_is_diagnosed(firstbad, tmp_path):
    (folder := tmp_path / "program").mkdir()
    (folder / "main.py").write_text(SCRIPT)
    (folder / "neighbour.py").write_text("ROWS = 3")
    done = firstbad("watch", "--out", "out", "program/main.py", "--out", "-h")
    assert (done.returncode, done.stdout) == (1, "['--out', '-h'] torch.Size([3])\n"), done.said
    assert (folder / "pool.onnx").exists()
    first, second = sorted(tmp_path.glob("out/*/diagnosis.json"))
    assert json.loads(first.read_text())["outcome"] == "clean"
    assert json.loads(second.read_text())["culprits"][0]["ops"] == ["aten.avg_pool2d"]
    assert run_repro(second.parent) == 1
    assert f'href="{second.parent.name}/index.html"' in (tmp_path / "out/index.html").read_text()


def test_ctrl_c_goes_on_to_the_diagnoses(tmp_path):
    loop = "while True:\n    f(torch.ones(2))\n    print(flush=True)\n    time.sleep(0.1)"
    (tmp_path / "serve.py").write_text(
        f"import time, torch\nf = torch.compile(lambda x: x.sin(), backend='eager')\n{loop}"
    )
    command = [sys.executable, "-m", "firstbad", "watch", "--out", "out", "serve.py"]
    as_in_a_terminal = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 0 and len(list(tmp_path.glob("out/*/diagnosis.json"))) == 1


def test_a_script_that_compiles_nothing_is_not_clean_and_a_foreign_page_is_kept(firstbad, tmp_path):
    (tmp_path / "plain.py").write_text("open('ran', 'a').write('x')")
    for _ in range(2):
        done = firstbad("watch", "--out", "out", "plain.py")
        assert done.returncode == 2 and "nothing to judge" in done.stderr
    (tmp_path / "out/index.html").write_text("mine")
    assert "Move it" in firstbad("watch", "--out", "out", "plain.py").stderr
    assert (tmp_path / "ran").read_text() == "xx"


def by_method(model, **settings):
    model.compile(**settings)
    return model


def by_forward(model, **settings):
    model.forward = torch.compile(model.forward, **settings)
    return model


def by_call(model, **settings):
    return torch.compile(model.__call__, **settings)


@pytest.mark.parametrize("way", [torch.compile, by_method, by_forward, by_call])
@pytest.mark.parametrize(("backend", "outcome"), [(doubling, "wrong"), (faithful, "clean")])
def test_each_way_to_compile_is_seen_with_its_settings(way, backend, outcome):
    torch.compiler.reset()  # earlier tests may have used up its limit on recompiling this forward
    compiled = way(Apply(torch.sin), backend=backend)
    with watch(progress=False) as watched:
        result = compiled(X)
    assert torch.equal(result, X.sin() * (2 if backend is doubling else 1))
    assert (watched.outcome, [each.model for each in watched.diagnoses]) == (outcome, ["Apply"])
    assert outcome in watched._repr_html_()


def test_the_model_and_its_inputs_are_judged_as_they_were():
    model, x = nn.Linear(8, 8), X.clone()
    with watch(progress=False) as watched:
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            torch.compile(lambda x: x * x.sum().item(), backend="eager", fullgraph=True)(x)
        torch.compile(model, backend="eager")(x)
        model.half()
        x.fill_(torch.nan)
    assert watched.outcome == "clean" and "in float32" in watched.diagnoses[1].notes[-1]
    assert model.weight.dtype == torch.float16


def test_a_program_that_dies_past_the_limit_on_calls_has_that_call_judged():
    def refuses_twelve(gm, example_inputs):
        assert len(example_inputs[0]) != 12, "no kernel of this size"
        return gm

    compiled = torch.compile(Apply(torch.sin), backend=refuses_twelve, dynamic=False)
    limit = torch._dynamo.config.patch(recompile_limit=64)
    with pytest.raises(Exception, match="no kernel"), limit, watch(progress=False) as watched:
        for size in itertools.count(2):
            compiled(torch.rand(size))
    assert watched.outcome == "crash" and "on call 9" in watched.diagnoses[0].summary


def test_a_failure_that_the_diagnosis_lacks_or_that_cuts_the_program_short_is_not_clean():
    def needs_gradients(gm, example_inputs):
        assert not torch.is_grad_enabled()
        return gm

    with pytest.raises(Exception, match="needs_gradients"), watch(progress=False) as watched:
        torch.compile(nn.Linear(8, 8), backend=needs_gradients)(X)
    assert outcomes(watched) == [("custom", "other")]
    with pytest.raises(KeyError), watch(progress=False) as watched:
        {}[torch.compile(nn.Linear(8, 8), backend="eager")(X)]
    assert (outcomes(watched), watched.outcome) == ([("inductor", "clean")], "other")


@pytest.mark.parametrize(
    ("step", "outcome"), [(lambda x: x.sum(0), "clean"), (lambda x: x.sum(0) / len(x), "crash")]
)
def test_an_exports_dynamic_dimensions_are_tried(step, outcome):
    with watch(progress=False) as watched:
        torch.export.export(
            Apply(step), (torch.rand(4, 3),), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}}
        )
    assert outcomes(watched) == [("export", outcome)]


def test_a_program_that_calls_backward_has_its_gradients_judged():
    from test_gradients import bad_backward

    with watch(progress=False) as watched:
        torch.compile(Host(a=torch.sigmoid), backend=bad_backward)(*inputs()).sum().backward()
    assert watched.outcome == "wrong" and watched.diagnoses[0].culprits[0].in_backward


def test_a_program_is_judged_decomposed_only_if_it_decomposes():
    with watch(progress=False) as watched:
        torch.export.export(Host(), inputs()).run_decompositions()
    assert outcomes(watched) == [("export", "clean")] * 2
    assert "run_decompositions" in watched.diagnoses[1].notes[0]


def test_the_other_onnx_exporter_is_not_judged_in_its_place(tmp_path):
    with watch(progress=False) as watched:
        torch.onnx.export(Host(), inputs(), tmp_path / "old.onnx", dynamo=False)
    assert outcomes(watched) == [("onnxruntime", "skipped")]


class Counting(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("tick", torch.zeros(1))

    def forward(self, x):
        self.tick = self.tick.add_(1) if self.in_place else self.tick + 1
        return x * self.tick


@pytest.mark.slow
def test_aot_inductor_is_seen_and_a_buffer_that_it_keeps_is_clean(tmp_path):
    program = torch.export.export(Counting(in_place=True), (X,))
    with watch(progress=False) as watched:
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert outcomes(watched) == [("aot-inductor", "clean")]


def test_aot_inductor_loses_a_buffer_that_is_replaced():  # pytorch#165444
    found = diagnose(
        nn.Sequential(Counting(in_place=False)),
        (X,),
        backend="aot-inductor",
        verdict_only=True,
        progress=False,
    )
    assert found.outcome == "wrong" and "on call 2" in found.summary


def test_assert_clean_takes_a_data_loader_and_raises_with_the_diagnosis():
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.rand(5, 6, 8)), batch_size=3)
    assert "2 calls" in assert_clean(Host(), batches, backend="export").notes[-1]
    with pytest.raises(AssertionError, match="aten.sin in blocks.b") as raised:
        assert_clean(Host(b=torch.sin), (x[:2] for (x,) in batches), backend=planted, locate_only=True)
    assert blamed(raised.value.diagnosis) == [("blocks.b", ["aten.sin"])]
    with pytest.raises(AssertionError, match="the limit is 1,000"):
        assert_clean(Host(), itertools.repeat(X))
