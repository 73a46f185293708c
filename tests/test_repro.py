"""A repro fails where its bug shows, passes once that is mended, and is confirmed by its own failure."""

import contextlib
import io
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hosts import run_repro

from firstbad import diagnose
from firstbad.judge.compare import Comparison
from firstbad.judge.expected import Expected
from firstbad.judge.outcomes import Failure, Verdict
from firstbad.judge.tolerances import calibrate, difference
from firstbad.search.repro import confirm
from firstbad.torch_settings import changed_settings


def status_with(script, build):
    """What the script would exit with, on a release whose backend is `build`."""
    names = {"__name__": "repro"}
    exec(script.replace("sys.excepthook =", "_ ="), names)
    names["build"] = build
    with contextlib.redirect_stdout(io.StringIO()):
        return names["main"]()


def in_float64(model, args):
    return lambda *args: model.double()(*(x.double() for x in args)).float()


class Knowing(Expected):
    """A judge that knows which result is the spoilt one."""

    def compare_one(self, name, actual):
        return Comparison(excess=np.inf if actual is self.spoilt else 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(64, 12), (2, 12), (12,), (3, 12, 40)])
@pytest.mark.parametrize("seed", range(5))
def test_the_check_sees_a_small_channel_and_lets_rounding_pass(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    scales = np.logspace(-3, 3, 12).reshape(12, *[1] * (len(shape) == 3))
    terms = (rng.normal(size=(16, *shape)) * scales).astype(dtype)
    eager, mended = (sum(terms[order]) for order in (np.arange(16), rng.permutation(16)))
    expected = Knowing({"y": eager}, {"y": terms.sum(0, dtype=float)})
    expected.spoilt = np.where(scales == scales.min(), 0, mended).astype(dtype)
    (tolerance,) = calibrate([expected], [{"y": expected.spoilt}]).tolerances
    assert difference(expected.spoilt, eager, tolerance)
    assert not difference(mended, eager, tolerance)


def test_a_crashs_repro_does_not_pass_a_wrong_result_beside_a_mask():
    def backend(model, args):
        from torch.fx.experimental.proxy_tensor import make_fx

        graph = make_fx(model)(*args)
        if "aten.mm" in graph.code and "aten.add" in graph.code:
            raise RuntimeError("no kernel for this fusion")
        return graph

    args = (torch.randn(8, 16), torch.randn(16, 8), torch.full((8, 8), -1e9).triu(1))
    repro = diagnose(lambda q, k, mask: q @ k + mask, args, backend=backend, progress=False).repro
    assert repro.confirmed
    assert status_with(repro.script, in_float64) == 0
    assert status_with(repro.script, lambda model, _: lambda *args: model(*args) + 0.01) == 1


def test_a_repro_keeps_the_matmul_precision_and_cannot_tell_without_its_packages(tmp_path):
    def backend(model):
        return lambda *args: model(*args) * (1 if torch.get_float32_matmul_precision() == "highest" else 1.01)

    torch.set_float32_matmul_precision("high")
    try:
        found = diagnose(torch.nn.Tanh(), (torch.randn(4, 8),), backend=backend, progress=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found.repro.confirmed and "by up to 0.01 of their size" in found.repro.output
    (tmp_path / "repro.py").write_text(found.repro.script.replace("import torch\n", "import absent\n"))
    assert run_repro(tmp_path) == 125


def test_the_numeric_settings_that_differ_are_carried():
    lines = [
        "torch.set_default_dtype(torch.float64)",
        "torch.use_deterministic_algorithms(True, warn_only=True)",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.enable_flash_sdp(False)",
        'torch.set_float32_matmul_precision("medium")',
    ]
    show = "print(*changed_settings()[1], sep='\\n')"
    start = f"import torch\nfrom {changed_settings.__module__} import changed_settings\n{show}"
    said = subprocess.check_output([sys.executable, "-c", "\n".join([start, *lines, show])], text=True)
    assert [line for line in said.strip().splitlines() if ".config" not in line] == lines


SMALL = ("value", 0.001, "")
WRONG, RESHAPED = (Verdict("wrong", Comparison(excess=50, kind=kind)) for kind in ("value", "shape"))
CRASH = Verdict("crash", failure=Failure("KeyError", "no kernel"))


@pytest.mark.parametrize(
    ("bug", "sort", "size", "confirmed"),
    [
        (WRONG, "value", 0.002, True),
        (WRONG, "value", 0.9, False),
        (WRONG, "shape", 1, False),
        (WRONG, "raised", 1, False),
        (RESHAPED, "shape", 1, True),
        (RESHAPED, "dtype", 1, False),
        (CRASH, "raised", 1, True),
        (CRASH, "died", 1, False),
        (CRASH, "value", 0.001, False),
    ],
)
def test_a_repro_is_confirmed_by_its_own_failure(bug, sort, size, confirmed):
    script = f'print(\'[["{sort}", {size}, "words"]]\')\nraise KeyError'
    assert confirm(script, bug, [SMALL]).confirmed == confirmed


class Drawing(torch.nn.Module):
    """A private remark."""

    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((width,), 0.7316))

    def forward(self, x):
        unneeded = x.cos()  # noqa: F841
        return x * self.gain * random.sample(range(1, 9), 1)[0]


def test_a_bug_that_needs_the_users_python_gets_a_repro_of_that_source(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Tanh(), Drawing(8)
    ).eval()  # pytorch#197085: drawn once, while tracing
    random.seed(1)
    found = diagnose(
        model, [(torch.randn(4, 8),) for _ in range(3)], options={"backend": "eager"}, progress=False
    )
    assert found.repro.confirmed and found.repro.holds_code and "some of your source" in repr(found)
    script = found.save(tmp_path).with_name("repro.py").read_text()
    assert "random.sample" in script and not any(x in script for x in ("unneeded", "private remark", "Tanh"))
