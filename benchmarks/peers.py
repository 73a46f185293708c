"""What a user would run in firstbad's place: `python -m peers TOOL`, beside a model.py."""

import runpy
import sys
from pathlib import Path


def plain_onnx_file() -> None:
    import numpy as np
    import onnxruntime

    print("ran", len(onnxruntime.InferenceSession("faulty.onnx").run(None, dict(np.load("inputs.npz")))))


def plain_inductor() -> None:
    import torch
    from model import inductor

    model, inputs = inductor()
    with torch.no_grad():
        print("ran", len(torch.compile(model)(**inputs)))


def plain_training() -> None:
    import torch
    from model import training

    model, inputs = training()
    torch.compile(model)(**inputs)[0].sum().backward()
    print("ran", sum(each.grad is not None for each in model.parameters()))


def plain_onnxruntime() -> None:
    import torch
    from model import onnxruntime

    model, inputs = onnxruntime()
    print("ran", len(torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False)(**inputs)))


def verify() -> None:
    import torch
    from model import onnxruntime
    from torch.onnx.verification import verify_onnx_program

    model, inputs = onnxruntime()
    program = torch.onnx.export(model, (), kwargs=inputs, dynamo=True, verbose=False)
    values = verify_onnx_program(program, compare_intermediates=True)
    print("differ:", [each.name for each in values if each.max_abs_diff > 1e-3])


def minify() -> None:
    """As torch's guide has it: a run that writes minifier_launcher.py, and then that script."""
    import contextlib
    import os

    import torch

    torch._dynamo.config.repro_after, torch._dynamo.config.repro_level = "aot", 4
    with contextlib.suppress(Exception):
        plain_inductor()
    launcher = max(Path().glob("torch_compile_debug/*/minifier/minifier_launcher.py")).absolute()
    os.chdir(launcher.parent)
    torch._dynamo.config.repro_after = None
    sys.argv[:] = [str(launcher), "minify", "--no-isolate"]  # its quickest setting
    runpy.run_path(str(launcher), run_name="__main__")
    print("minimal:", Path("repro.py").read_text(encoding="utf-8").partition("def forward")[2])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
