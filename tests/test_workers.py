"""Isolation, with forks and with fresh processes. No GPU is used: where one matters, a stand-in plays it."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hosts import Apply, Host, blamed, inputs, planted

from firstbad import diagnose, workers
from firstbad.torch_settings import random_state
from firstbad.workers import Pool, scratch_folder
from firstbad.workers.carrying import _is_users_file


def refuse(work, listen, reason):
    raise AssertionError(f"It would run in the caller's process: {reason}")


@pytest.fixture
def spawn(monkeypatch):
    monkeypatch.setenv("FIRSTBAD_START_METHOD", "spawn")
    monkeypatch.setattr(workers, "_here", refuse)


@pytest.fixture(params=["fork", "spawn"])
def either(request, spawn, monkeypatch):
    monkeypatch.setenv("FIRSTBAD_START_METHOD", request.param)


def ran_apart(diagnosis):
    return not any("cannot be sent" in note for note in diagnosis.notes)


def careless(model, args):
    """It spoils the model and the random state, and then has the planted faults."""
    built = planted(model, args)
    torch.manual_seed(1)
    np.random.seed(1)
    model.spoilt = True
    return built


def test_a_segfault_and_a_wrong_value_are_located_and_the_caller_is_untouched(either):
    model = Host(b=torch.sin, d=torch.lgamma)
    before = random_state()
    found = diagnose(model, inputs(), backend=careless, locate_only=True, progress=False)
    assert found.outcome == "crash" and "SIGSEGV" in found.summary and ran_apart(found)
    assert blamed(found) == [("blocks.b", ["aten.sin"]), ("blocks.d", ["aten.lgamma"])]
    assert random_state() == before and not hasattr(model, "spoilt")


def hangs_on_erfc(model, args):
    import time

    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(model)(*args)
    if "erfc" in graph.code:
        time.sleep(3600)
    return graph


def test_a_hang_is_located(either):
    model = torch.nn.Sequential(torch.nn.Tanh(), Apply(torch.erfc), torch.nn.ReLU())
    found = diagnose(model, inputs(), backend=hangs_on_erfc, timeout=4, locate_only=True, progress=False)
    assert (found.outcome, blamed(found)) == ("crash", [("1", ["aten.erfc"])])
    assert "hangs" in found.summary and ran_apart(found)


@pytest.mark.slow
def test_the_repro_of_a_hang_ends():
    found = diagnose(Host(c=torch.erfc), inputs(), backend=hangs_on_erfc, timeout=3, progress=False)
    assert found.repro.confirmed and "did not finish" in found.repro.output


def test_a_build_that_is_only_slow_blames_nobody():
    def slow(model):
        time.sleep(2)
        return model

    found = diagnose(Apply(torch.sin), inputs(), backend=slow, timeout=1.5, progress=False)
    assert (found.outcome, found.culprits) == ("error", []) and "Raise --timeout" in found.summary


def test_a_model_that_hangs_in_eager_is_an_error(monkeypatch):
    monkeypatch.setattr("firstbad.api.SHORTEST_SILENCE", 5)
    found = diagnose(lambda x: time.sleep(3600), inputs(), backend=planted, timeout=1, progress=False)
    assert found.outcome == "error" and "hung for 5 s" in found.summary


def asserts_on_the_device(model, args):
    """A stand-in for a kernel's assert: the call returns, and every later wait for the GPU raises."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    def compiled(*args):
        if "erfc" in graph.code:
            torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
            torch.cuda.get_rng_state = synchronize
        return graph(*args)

    graph = make_fx(model)(*args)
    return compiled


def test_a_sticky_error_of_the_gpu_ends_one_worker_and_is_located(spawn):
    found = diagnose(Host(a=torch.erfc), inputs(), backend=asserts_on_the_device, locate_only=True)
    assert (found.outcome, blamed(found)) == ("crash", [("blocks.a", ["aten.erfc"])])
    assert "device-side assert" in found.summary


def test_workers_go_on_once_the_first_build_has_started_cuda(tmp_path, monkeypatch):
    def starting_cuda():
        monkeypatch.setattr(workers, "cuda_has_started", lambda: True)

    with Pool(tmp_path, warm_up=starting_cuda) as pool:
        forked = pool.run([os.getpid], 60)
        pool.warm_up = None
        monkeypatch.setattr("firstbad.workers.carrying._patches_in", lambda *_: ())
        first, second = (pool.run([os.getpid], 60) for _ in range(2))
        (died,) = pool.run([os.abort], 60)
        assert first == second and died.cause == "SIGABRT"
        assert len({os.getpid(), *forked, *first, *pool.run([os.getpid], 60)}) == 4


class Awkward(torch.nn.Module):
    """None of its parts can be pickled as it is."""

    def __init__(self):
        super().__init__()
        self.old = torch.nn.utils.weight_norm(torch.nn.Linear(8, 8))
        self.new = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 8))
        self.loaded = torch.export.export(Host(), inputs()).module()
        self.lock = threading.Lock()

    def forward(self, x):
        with self.lock:
            return self.loaded(self.new(self.old(x)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_healthy_model_that_pickle_refuses_is_clean(spawn):
    found = diagnose(Awkward(), inputs(), backend=planted, progress=False)
    assert found.outcome == "clean" and ran_apart(found), found.notes[0]


def test_a_model_that_cannot_be_sent_is_judged_here_and_says_so(monkeypatch):
    monkeypatch.setenv("FIRSTBAD_START_METHOD", "spawn")

    def zeroing(model):
        model.blocks.a.first.weight.zero_()
        return model

    with socket.socket() as unsendable:
        model = Host()
        model.link, before = unsendable, random_state()
        found = diagnose(model, inputs(), backend=zeroing, verdict_only=True, progress=False)
    assert found.outcome == "wrong" and not ran_apart(found)
    assert model.blocks.a.first.weight.any() and random_state() == before


def test_a_tensors_hook_and_a_loaded_program_arrive(spawn, tmp_path):
    weight, program = torch.ones(2, requires_grad=True), torch.export.export(Host(), inputs()).module()
    weight.register_hook(lambda gradient: gradient * 3)

    def work():
        weight.sum().backward()
        return weight.grad.tolist(), program(*inputs()).tolist()

    with Pool(tmp_path) as pool:
        assert pool.run([work], 60) == [([3, 3], program(*inputs()).tolist())]


def test_a_library_that_goes_by_another_name_is_not_the_users():
    assert not _is_users_file("distutils.dir_util", "/env/site-packages/setuptools/_distutils/dir_util.py")
    assert _is_users_file("models.net", "/project/models/net.py")


def test_weights_are_written_once_and_a_workers_writes_reach_nobody(spawn, tmp_path):
    weights, array = torch.ones(2**16), np.ones(2**16)

    def spoil():
        array[:] += 1
        return weights.add_(1).sum().item(), array.sum()

    with Pool(tmp_path) as pool:
        assert pool.run([spoil], 60) == pool.run([spoil], 60) == [(2**17, 2**17)]
    assert len(list(tmp_path.iterdir())) == 2 and weights.sum() == array.sum() == 2**16


NEIGHBOUR = """
import torch

class Config:
    shift = 0

    @staticmethod
    def scale():
        return SCALE

SCALE, config, TABLE = 1, Config(), {0: torch.exp}

def scaled(x):
    return torch.nn.functional.silu(TABLE[0](x)) * config.scale() + config.shift
"""
CELLS = [
    "import torch, torch._inductor.config, firstbad, neighbour",
    """
@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@double.register_fake
def _(x):
    return torch.empty_like(x)
""",
    """
import functools
plain_gelu = torch.nn.functional.gelu
plain_forward = torch.nn.Linear.forward

@functools.wraps(plain_forward)
def forward(self, x):
    return plain_forward(self, x) + 1

torch.nn.Linear.forward = forward
torch.nn.functional.gelu = lambda x: plain_gelu(x) + 1
neighbour.SCALE, neighbour.config.shift, neighbour.TABLE[0] = 3, 2, torch.tanh
torch.nn.functional.silu = torch.nn.functional.relu
torch.set_float32_matmul_precision("high")
torch._inductor.config.cpp.simdlen = 1
""",
    """
OFFSET = torch.randn(4)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        x = neighbour.scaled(torch.nn.functional.gelu(self.linear(double(x)))) + OFFSET
        return x.sin()

model, x = Net().eval(), torch.randn(3, 4)
here = model(x).detach()

@torch._dynamo.register_backend
def backend(gm, example_inputs):
    assert torch.get_float32_matmul_precision() == "high" and torch._inductor.config.cpp.simdlen == 1
    for node in gm.graph.find_nodes(op="call_method", target="sin"):
        node.target = "cos"
    gm.recompile()
    return gm

def same_as_here(model):
    return lambda x: here
""",
    "print(firstbad.diagnose(model, (x,), backend=same_as_here, verdict_only=True, progress=False))",
    "print(firstbad.diagnose(model, (x,), options={'backend': 'backend'}, locate_only=True, progress=False))",
]


def test_a_notebooks_classes_operations_patches_and_settings_reach_a_fresh_process(spawn, tmp_path):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    shell = "from IPython.core.interactiveshell import InteractiveShell as Shell"
    script = f"{shell}\nfor cell in {CELLS!r}:\n    Shell.instance().run_cell(cell).raise_error()"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("clean") and "cannot be sent" not in done.stdout, done.stdout + done.stderr
    assert "Culprit: aten.sin" in done.stdout and "return x.sin()" in done.stdout, done.stdout


def test_the_folder_of_a_killed_run_is_cleared_and_that_of_a_live_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = "import os, firstbad.workers as w\nwith w.scratch_folder():\n    os.kill(os.getpid(), 9)"
    run = partial(subprocess.run, [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)})
    with scratch_folder() as live:
        assert run().returncode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == 2
        with scratch_folder() as new:
            assert set(Path(tmp_path).iterdir()) == {live, new}
