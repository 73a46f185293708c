"""Whose build of torch a Python has, and how its Inductor compiles."""

import contextlib
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass

from firstbad.sweep.environments import Environment, cache_folder
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.kernels import variables

SECONDS = 600
# It prints all that it knows after each step, since an old torch or an absent compiler stops it early.
PROBE = """
import json, platform
from importlib import metadata

found = {}

def tell(**facts):
    found.update(facts)
    print(json.dumps(found), flush=True)

installed = metadata.distribution("torch")
if (installed.read_text("INSTALLER") or "").strip() == "conda":
    tell(source="conda-forge")
else:
    tag = installed.version.partition("+")[2]  # PyPI allows none
    tell(source=f"a +{tag} build" if tag else "PyPI")

import torch._dynamo

if not torch._dynamo.is_dynamo_supported():
    tell(fault=f"torch.compile of {torch.__version__} does not run on Python {platform.python_version()}.")
    raise SystemExit

from torch._inductor import cpp_builder, cpu_vec_isa

cpp_builder.get_cpp_compiler()
picked, of_eager = cpu_vec_isa.pick_vec_isa(), torch.backends.cpu.get_cpu_capability()
tell(instruction_set=str(picked) if picked else "none")
if not picked and of_eager.startswith("AVX") and found["source"] == "conda-forge":
    tell(fault=f"Its Inductor uses no vector instructions, though the processor has {of_eager}.")
"""


@dataclass(frozen=True)
class TorchBuild:
    source: str = ""
    instruction_set: str = ""  # empty where Inductor cannot compile at all
    fault: str = ""  # why it would not compile as the user's torch does


def torch_build(environment: Environment, interpreter: Interpreter) -> TorchBuild:
    """Inductor finds its instructions by compiling, which takes seconds, so the answer is kept."""
    kept = cache_folder() / "torch-builds" / f"{interpreter.fingerprint()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return TorchBuild(**json.loads(kept.read_bytes()))
    answer = _probe(environment, interpreter)
    build = TorchBuild(**json.loads(answer))
    if build.instruction_set and not build.fault:
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(answer)
    return build


def _probe(environment: Environment, interpreter: Interpreter) -> str:
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(subprocess.TimeoutExpired):
        cold = {"TORCHINDUCTOR_CACHE_DIR": scratch}
        done = subprocess.run(
            [interpreter.python, "-c", PROBE],
            cwd=scratch,
            env=os.environ | variables(environment, interpreter) | cold,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        return next((x for x in reversed(done.stdout.splitlines()) if x.startswith('{"source"')), "{}")
    return "{}"
