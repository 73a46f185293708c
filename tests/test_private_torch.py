"""The effect of each private torch API that firstbad uses. A moved flag does nothing, and says nothing.

`make test` runs this on the newest torch, and `make test-releases` on the oldest, without conftest.py.
"""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hosts import Host, blamed, inputs, planted
from torch._inductor import config

import firstbad
from firstbad import torch_compat
from firstbad.fixes.export_fake_kernel import EFFICIENT, mend_efficient_attention


@pytest.mark.parametrize("activity", ["compiling", "exporting"])
def test_as_if_turns_the_flag_on_and_off(activity):
    if not (flag := getattr(torch.compiler, f"is_{activity}", None)):
        pytest.skip(f"this torch has no is_{activity}")
    with torch_compat.as_if(activity):
        assert flag()
    assert not flag()


def test_the_tape_takes_the_branch_that_a_compiler_takes():
    def only_when_traced(x):
        return (x if x.max() > 9 else -x) if torch.compiler.is_compiling() else x

    found = firstbad.diagnose(Host(b=only_when_traced), inputs(), backend="export", locate_only=True)
    assert blamed(found) == [("blocks.b", ["aten.item"])]


def test_no_cached_graphs_makes_inductor_run_again():
    from torch._inductor.graph import GraphLowering

    def lowerings():
        torch._dynamo.reset()
        with patch.object(GraphLowering, "run", autospec=True, side_effect=GraphLowering.run) as run:
            torch.compile(lambda x: x @ x)(torch.ones(4, 4))
        return run.call_count

    with config.patch(fx_graph_cache=True):
        lowerings()
        assert lowerings() == 0
        with torch_compat.no_cached_graphs():
            assert lowerings() == 1


def test_a_dynamic_mark_is_read_back_and_saves_a_second_trace():
    traces = []
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: traces.append(graph) or graph)
    first = torch_compat.mark_dynamic(torch.ones(2, 5), [1])
    assert torch_compat.dynamic_dims(first) == [1]
    compiled(first)
    compiled(torch.ones(2, 7))
    assert len(traces) == 1

    torch._dynamo.mark_dynamic(users := torch.ones(2, 5), 0)
    assert (torch_compat.dynamic_dims(users), torch_compat.dynamic_dims(torch.ones(2))) == ([0], [])


def test_arguments_get_their_names():
    named = torch_compat.named_arguments(torch.ops.aten.add.Tensor, ("x", "y"), {"alpha": 2})
    assert named == {"self": "x", "other": "y", "alpha": 2}


def test_a_custom_operations_kernels_are_found_and_its_fake_is_checked():
    def real(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def fake(x):
        return x.new_empty(x.shape, dtype=torch.float64)

    op = torch.library.custom_op("private_test::double", real, mutates_args=())
    op.register_fake(fake)
    assert torch_compat.custom_op_kernels("private_test.double") == [real, fake]
    assert firstbad.check_fake_kernels(op, (torch.ones(2),)).outcome == "wrong"
    assert firstbad.check_fake_kernels(torch.sin, (torch.ones(2),)).outcome == "clean"


def test_forgotten_compile_threads_are_made_anew():
    from torch._inductor.async_compile import AsyncCompile

    with config.patch(compile_threads=2):
        inherited = AsyncCompile.pool()
        assert AsyncCompile.pool() is inherited
        torch_compat.forget_compile_threads()
        assert AsyncCompile.pool() is not inherited


def test_a_replaced_fake_kernel_is_the_one_that_runs():
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    mode = FakeTensorMode()
    q = FakeTensor(mode, torch.empty(1, 2, 8, 8, device="meta"), torch.device("cuda:0"))
    with mend_efficient_attention(), mode:
        assert EFFICIENT(q, q, q, None, False)[2].device.type == "cpu"


def test_the_dispatcher_names_operations_and_each_can_be_spelt_in_a_repro():
    """F.gelu lives in torch._C._nn, and the sin comes through torch.ops."""
    model = Host(a=F.gelu, c=lambda x: torch.ops.aten.sin.default(F.gelu(x)))
    found = firstbad.diagnose(model, inputs(), backend=planted, progress=False)
    assert (blamed(found), found.repro.confirmed) == ([("blocks.c", ["aten.sin"])], True)


def test_a_write_to_a_buffer_is_seen_and_undone():
    model = torch.nn.BatchNorm1d(6)

    def forgetful(model):
        return lambda x: F.batch_norm(x, None, None, model.weight, model.bias, training=True)

    outcomes = [
        firstbad.diagnose(model, inputs(), backend=each, verdict_only=True).outcome
        for each in (lambda model: model, forgetful)
    ]
    assert outcomes == ["clean", "wrong"] and not model.running_mean.any()


def test_dynamos_counters_tell_when_nothing_was_compiled():
    disabled = torch.compiler.disable(lambda x: x + 1)
    found = firstbad.diagnose(lambda x: disabled(x), inputs(), verdict_only=True)
    assert found.outcome == "error" and "compiled nothing" in found.summary


def test_suppressed_errors_do_not_hide_a_crash():
    def refusing(model):
        return torch.compile(model, backend=lambda graph, _: 1 / 0)

    with torch._dynamo.config.patch(suppress_errors=True):
        assert firstbad.diagnose(Host(), inputs(), backend=refusing, verdict_only=True).outcome == "crash"


def test_a_setting_reaches_the_repro_and_inductors_options_find_the_stage():
    with config.patch({"cpp.inject_log1p_bug_TESTING_ONLY": "accuracy"}):
        found = firstbad.diagnose(lambda x: x.abs().log1p(), inputs(), progress=False)
    assert (blamed(found), found.stage) == ([("", ["aten.log1p"])], "code generation")
    assert found.repro.confirmed and "inject_log1p_bug" in found.repro.script
