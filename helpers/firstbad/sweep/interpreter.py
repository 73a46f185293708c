"""A Python that is ready to run a notebook or a diagnosis, and what it holds."""

import json
import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from firstbad.errors import SetupError
from firstbad.sweep.environments import PYTHONS, digest
from firstbad.sweep.gpu import gpu

SETTINGS = ("TORCH", "PYTORCH", "CUDA", "NVIDIA", "ATEN", "ONEDNN", "MKL", "OMP_NUM", "CXX", "PYTHONPATH")
PROBE = """
import json, sys
from importlib import metadata
found = {each.metadata["Name"]: each.version for each in reversed(list(metadata.distributions()))}
version = ".".join(map(str, sys.version_info[:3]))
print(json.dumps([version, sys.prefix, {name: found[name] for name in found if name}]))
"""


@dataclass(frozen=True)
class Interpreter:
    python: Path
    version: str
    prefix: Path
    packages: dict[str, str]
    overlay: Path | None = None  # set for the user's own Python: what it lacks

    @classmethod
    def at(cls, python: Path) -> "Interpreter":
        """Ask that Python about itself."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
        try:
            with tempfile.TemporaryDirectory() as nowhere:
                command = [str(python), "-B", "-c", PROBE]
                answer = subprocess.check_output(
                    command, cwd=nowhere, env=variables, stderr=subprocess.DEVNULL, timeout=120
                )
            version, prefix, packages = json.loads(answer.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError):
            version = "0"
        if Version(version) < Version(PYTHONS[-1]):
            raise SetupError(
                f"{python} is not a working Python {PYTHONS[-1]} or newer. Give the path of one that is."
            )
        return cls(python, version, Path(prefix), {canonicalize_name(x): packages[x] for x in packages})

    def fingerprint(self) -> str:
        """It changes with anything that could change what this Python computes."""
        settings = sorted(each for each in os.environ.items() if each[0].startswith(SETTINGS))
        return digest(str(self.python), self.version, sorted(self.packages.items()), settings, _hardware())


@cache
def _hardware() -> tuple[object, ...]:
    described = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    processor = sorted({line for line in described if line.startswith(("model name", "flags", "Features"))})
    return platform.system(), platform.machine(), os.cpu_count(), processor, gpu()
