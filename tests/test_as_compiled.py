"""The model is judged as the user runs it: compiled, with their settings and caches, and more than once."""

import json
import os
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from hosts import Host, blamed, inputs
from torch import nn

from firstbad import diagnose
from firstbad.torch_compat import compile_settings, new_graph_caches

torch._dynamo.reset()
X = torch.linspace(1, 2, 8)


def verdict(model, args=(X,), **options):
    return diagnose(model, args, verdict_only=True, progress=False, **options)


def faithful(graph, example_inputs):
    return graph


def wrong_sine(gm, example_inputs):
    for node in gm.graph.nodes:
        if node.target is torch.sin:
            node.target = torch.cos
    gm.recompile()
    return gm


def breaks(x):
    y = x.tanh()
    torch._dynamo.graph_break()
    return y + 1


@pytest.mark.parametrize("backend", [wrong_sine, lambda model: torch.compile(model, backend=wrong_sine)])
def test_a_users_backend_with_dynamo_off_is_an_error(backend, monkeypatch):
    assert verdict(Host(a=torch.sin), inputs(), backend=backend).outcome == "wrong"
    assert verdict(Host(), inputs(), backend=backend).outcome == "clean"
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    found = verdict(Host(a=torch.sin), inputs(), backend=backend)
    assert found.outcome == "error" and "compiled nothing" in found.summary


def test_calls_past_the_recompile_limit_are_compiled_too():
    def by_name(x, name):
        return torch.sin(x) if name == "sine" else x + len(name)

    calls = [(X, name) for name in ("a", "bb", "ccc")]
    with torch._dynamo.config.patch(cache_size_limit=2):
        healthy = verdict(by_name, calls, backend=wrong_sine)
        spoilt = verdict(by_name, [*calls, (X, "sine")], backend=wrong_sine)
        strict = verdict(by_name, calls, backend=wrong_sine, options={"fullgraph": True})
    assert (healthy.outcome, spoilt.outcome, strict.outcome) == ("clean", "wrong", "crash")
    assert "on call 4" in spoilt.summary and "limit was lifted" in repr(healthy)


def test_a_call_in_which_no_compiled_code_ran_is_named():
    unseen = torch.compiler.disable(lambda x: x + 1)
    found = verdict(lambda x, plain: unseen(x) if plain else -x, [(X, False), (X, True)], backend=wrong_sine)
    assert found.outcome == "clean" and "No compiled code ran in call 2." in found.notes


def wrapped(model, **settings):
    return torch.compile(model, **settings)


def in_place(model, **settings):
    model.compile(**settings)
    return model


def by_forward(model, **settings):
    model.forward = torch.compile(model.forward, **settings)
    return model


def as_a_function(model, **settings):
    return torch.compile(lambda x: model(x), **settings)


def one_block(model, **settings):
    model.blocks["b"] = torch.compile(model.blocks["b"], **settings)
    return model


FORMS = [wrapped, in_place, by_forward, as_a_function, one_block]


@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_model_keeps_its_backend(form):
    assert verdict(form(Host(b=torch.sin), backend=wrong_sine), inputs()).outcome == "wrong"
    assert verdict(form(Host(b=torch.sin), backend=faithful), inputs()).outcome == "clean"


@pytest.mark.parametrize("form", [wrapped, in_place, by_forward])
def test_fullgraph_reaches_the_verdict_and_the_workaround(form):
    assert verdict(form(Host(b=breaks), backend="eager"), inputs()).outcome == "clean"
    model = form(Host(b=breaks), backend="eager", fullgraph=True, dynamic=False)
    found = diagnose(model, inputs(), progress=False)
    assert (found.outcome, found.stage, found.workaround.verified) == ("crash", "tracing", True)
    assert found.settings == {"options": {"backend": "eager", "dynamic": False, "fullgraph": True}}
    assert found.workaround.text.endswith('torch.compile(model, backend="eager", dynamic=False)')
    exec(found.workaround.text, names := {"model": model, "args": inputs()})
    torch.testing.assert_close(names["compiled"](*inputs()), Host(b=breaks)(*inputs()))


@pytest.mark.parametrize("form", [in_place, by_forward, one_block])
def test_with_no_fork_the_users_model_stays_compiled_and_torch_as_it_was(form, monkeypatch):
    monkeypatch.setenv("FIRSTBAD_START_METHOD", "spawn")
    model = form(Host(b=torch.sin), backend=wrong_sine)
    before = model(*inputs()), torch._dynamo.optimize, os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    assert verdict(model, inputs()).outcome == "wrong"
    assert torch.equal(model(*inputs()), before[0])
    assert (torch._dynamo.optimize, os.environ.get("TORCHINDUCTOR_CACHE_DIR")) == before[1:]


def test_options_reach_the_pieces_and_the_repro():
    def wrong_if_dynamic(gm, example_inputs, mode=None):
        is_dynamic = any(isinstance(each, torch.SymInt) for each in example_inputs)
        return wrong_sine(gm, example_inputs) if is_dynamic and mode == "fast" else gm

    model, calls = Host(c=torch.sin), [inputs(5), inputs(7)]
    assert (
        verdict(model, calls, backend=wrong_if_dynamic, options={"dynamic": False, "mode": "fast"}).outcome
        == "clean"
    )
    found = diagnose(model, inputs(), backend=wrong_if_dynamic, options={"dynamic": True, "mode": "fast"})
    assert blamed(found) == [("blocks.c", ["aten.sin"])]
    assert found.repro.confirmed and 'dynamic=True, mode="fast"' in found.repro.script


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"mode": "max-autotune", "dynamic": True},
        {"backend": "aot_eager", "fullgraph": True},
        {"backend": faithful},
    ],
)
def test_the_settings_are_read_back(settings):
    assert compile_settings(torch.compile(breaks, **settings)) == settings
    assert compile_settings(torch.compile(Host(), **settings)) == settings
    assert compile_settings(torch.compile(breaks, options={"max_fusion_size": 1})) == {"max_fusion_size": 1}
    assert compile_settings(torch.compiler.disable(breaks)) is None


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"fullgrph": True}, "Did you mean 'fullgraph'"),
        ({"mode": "quick"}, "no mode 'quick'"),
        ({"dynamic": "yes"}, "true or false"),
        ({"pattern_matcher": "off"}, "refuses these options"),
    ],
)
def test_a_bad_option_is_no_crash_of_the_compiler(options, said):
    found = verdict(torch.sin, options=options)
    assert found.outcome == "error" and said in found.summary


def test_graphs_are_cached_in_a_new_folder_and_sources_in_the_usual_one():
    from torch._inductor import codecache, config

    usual, before, was_on = codecache.cache_dir(), dict(os.environ), config.fx_graph_cache
    with new_graph_caches():
        graphs, (_, source) = codecache.FxGraphCache._get_tmp_dir(), codecache.write("// nothing", "cpp")
        assert config.fx_graph_cache == was_on
    assert source.startswith(usual) and not graphs.startswith(usual)
    assert dict(os.environ) == before


def test_a_stale_cache_is_a_stage_and_turning_it_off_the_workaround():
    def scaled_norm(x, level):  # pytorch#197889
        return nn.functional.rms_norm(x * level, (8,), eps=level + 0.5)

    found = diagnose(scaled_norm, [(X, level) for level in (3.0, 2.0, 0.25)], progress=False)
    assert (found.outcome, found.stage, found.workaround.verified) == ("wrong", "cache", True)
    assert '"fx_graph_cache": False' in found.workaround.text


def marked(x, **bounds):
    torch._dynamo.mark_dynamic(x := x.clone(), 0, **bounds)
    return (x,)


@pytest.mark.parametrize(("backend", "outcome"), [("export", "crash"), ("onnxruntime", "wrong")])
def test_a_dynamic_dimension_that_the_export_fixed_is_reported(backend, outcome):
    fixed = verdict(lambda x: x * int(x.shape[0]), marked(X), backend=backend)
    assert fixed.outcome == outcome and "not for that one" in repr(fixed)
    free = verdict(lambda x: x * x.shape[0], marked(X), backend=backend)
    assert free.outcome == "clean" and "2 calls (8; 9)" in repr(free)


def test_the_other_size_is_one_that_the_model_and_the_mark_allow():
    def tried(model, args):
        return verdict(model, args, backend=lambda model: model).notes

    assert "(8; 10)" in tried(lambda x: x.view(-1, 2), marked(X))[-1]
    assert "(8; 7)" in tried(torch.sin, marked(X, min=2, max=8))[-1]
    assert "No other size of args[0].shape[0]" in tried(lambda x: x.view(8), marked(X))[0]


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.inner = step, 0, SimpleNamespace(seen=deque())

    def forward(self, x):
        return x * self.step(self)


def counting(module):
    module.count += 1
    return module.count


def remembering(module):
    module.inner.seen.append(1)
    return len(module.inner.seen)


@pytest.mark.parametrize(
    ("step", "backend"), [(counting, "export"), (remembering, "export"), (counting, "onnxruntime")]
)
def test_state_in_python_that_an_export_freezes_is_wrong(step, backend):
    found = verdict(Stateful(step).eval(), backend=backend)
    assert found.outcome == "wrong" and "keeps state in Python" in repr(found)
    assert verdict(Stateful(step).eval(), options={"backend": "eager"}).outcome == "clean"


def test_state_in_a_closure_is_tried_too():
    steps = 0

    def stream(x):
        nonlocal steps
        steps += 1
        return x * steps

    assert verdict(stream, backend="export").outcome == "wrong"
    assert verdict(stream, options={"backend": "eager"}).outcome == "clean"


def test_a_model_that_adds_its_own_hooks_in_the_first_call_is_clean():
    def hooking(module):
        if not hasattr(module, "is_hooked"):
            module.is_hooked = True
            module.register_forward_hook(lambda _, __, output: output + 1)
        return 1

    assert verdict(Stateful(hooking).eval(), backend=lambda model: model).outcome == "clean"


def test_a_clean_says_what_it_covered(tmp_path):
    found = verdict(Host(), [inputs(5), inputs(7)], dtype="bfloat16", options={"backend": "eager"})
    found.save(tmp_path)
    stored = json.loads((tmp_path / "diagnosis.json").read_text())
    said = "This covers 2 calls (2×5×8; 2×7×8), in bfloat16, with backend=eager, forward only. A fault of "
    assert all(said in text for text in (repr(found), found._repr_html_(), stored["notes"][0]))
    assert 1e-3 < float(stored["notes"][0].removeprefix(said).split()[0]) < 0.2
    assert stored["settings"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(("backend", "outcome"), [(wrong_sine, "wrong"), (faithful, "clean")])
def test_a_compiled_function_that_the_model_calls_keeps_its_backend(backend, outcome):
    helper = torch.compile(lambda x: torch.sin(x), backend=backend, fullgraph=True)
    for model in (lambda x: helper(x) + 1, torch.no_grad()(helper)):
        assert verdict(model, options={"backend": "eager"}).outcome == outcome
    assert verdict(lambda x: helper(x) + 1, backend="export").outcome == "clean"


def test_a_compiled_function_that_the_model_calls_keeps_fullgraph():
    helper = torch.compile(breaks, backend="eager", fullgraph=True)
    assert verdict(lambda x: helper(x) + 1).outcome == "crash"
