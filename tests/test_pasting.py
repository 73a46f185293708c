"""A workaround runs as it is pasted, and a fix counts only once it is proven."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hosts import Host, inputs

from firstbad import Reference, diagnose, record
from firstbad.judge.outcomes import Verdict
from firstbad.pipeline import precision
from firstbad.records import VERDICT_MIME
from firstbad.search.contracts import Backend
from firstbad.search.recipe import Form, Recipe

torch._dynamo.reset()


@dataclass
class Result:
    value: torch.Tensor


def run_as_pasted(workaround, **names):
    assert workaround.verified
    exec(workaround.text, names)
    return names["compiled"]


def test_an_export_of_a_function_defines_its_own_dynamic_shapes():
    def scaled(x, *, by):
        return Result(x * by)

    calls = [{"x": torch.ones(size, 2), "by": torch.ones(2)} for size in (3, 5)]
    found = diagnose(scaled, calls, backend="export", progress=False)
    compiled = run_as_pasted(found.workaround, model=scaled, args=(), kwargs=calls[0])
    assert compiled(x=torch.ones(9, 2), by=torch.ones(2))[0].shape == (9, 2)


@dataclass(frozen=True)
class Profiled(Backend):
    """Like an engine, it takes only the shapes that `calls` has. It is wrong until it is mended."""

    name = title = "profiled"
    error: int = 1

    def recipe(self, form):
        code = (
            "known = [[x.shape for x in each] for each, _ in calls]\n"
            "def compiled(*inputs):\n"
            "    assert [x.shape for x in inputs] in known\n"
            f"    return model(*inputs, **kwargs) + {self.error}\n"
        )
        return Recipe("compiled", [code], reads=["calls", "kwargs"])

    def workarounds(self, suspects):
        yield "Mend it.", Profiled(0)


def test_a_recipe_that_reads_calls_and_kwargs_gets_them(monkeypatch):
    monkeypatch.setattr("firstbad.pipeline.compiled.write_repro", lambda *_: None)
    model = torch.nn.Tanh()
    found = diagnose(model, [inputs(4), inputs(6)], backend=Profiled(), progress=False)
    compiled = run_as_pasted(found.workaround, model=model, args=inputs(6))
    torch.testing.assert_close(compiled(*inputs(4)), model(*inputs(4)))


def test_the_calls_of_an_onnx_file_are_its_shapes_and_none_of_its_values():
    from types import SimpleNamespace

    from firstbad.pipeline.remedy import pasted

    file = SimpleNamespace(form=Form(), feeds=[{"ids": np.full((1, size), 31337)} for size in (2, 5)])
    text = pasted(file, Profiled()).pasted.text().partition("known")[0]
    exec(text, names := {})
    assert [feed["ids"].shape for feed in names["calls"]] == [(1, 2), (1, 5)] and "31337" not in text


def test_a_float32_workaround_whose_proof_fails_is_not_offered(monkeypatch):
    def overflows(x):
        return (x * 300).square() / 9e4

    monkeypatch.setattr(precision, "_repro", lambda *_: None)
    model, how = Host(b=overflows), {"backend": "eager", "dtype": "float16", "progress": False}
    assert diagnose(model, inputs(), **how).workaround.verified
    monkeypatch.setattr(precision, "pasted", lambda model, mended: replace(mended, pasted=Recipe("1 / 0")))
    found = diagnose(model, inputs(), **how)
    assert (found.outcome, found.workaround) == ("wrong", None)


def test_a_reference_gives_each_run_its_own_inputs():
    x = torch.ones(4)
    reference = Reference(lambda x: x.mul_(2), x)
    assert x.sum() == 4
    x.zero_()
    assert [reference.judge(lambda x: x.mul_(2)).outcome for _ in range(2)] == ["clean", "clean"]
    assert reference.judge(lambda x: x.mul_(3)).outcome == "wrong"


@pytest.mark.parametrize(("again", "verified"), [(torch.cos, True), (torch.sin, False), (None, False)])
def test_a_fix_is_verified_only_if_the_bug_comes_back_without_it(again, verified, monkeypatch):
    shown = {}
    monkeypatch.setattr("firstbad.notebook.display", lambda data, raw: shown.update(data))
    judge = Reference(torch.sin, torch.ones(2)).judge
    record(judge(torch.cos), judge(torch.sin), again and judge(again))
    assert shown[VERDICT_MIME]["fix_verified"] is verified


def test_another_failure_is_an_outcome_and_no_traceback(monkeypatch):
    monkeypatch.setattr(
        "firstbad.pipeline.as_compiled.CompiledTorch.first_build", lambda _: (Verdict("other"), [])
    )
    found = diagnose(torch.sin, inputs(), backend=lambda model: model, progress=False)
    assert (found.outcome, found.exit_code, found.culprits) == ("other", 2, [])
