"""Results and their JSON form. Every kernel imports this."""

import json
import math
import os
import platform
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from firstbad.errors import SetupError

FORMAT = 1
MENDED = "mended.onnx"
VERDICT_MIME = "application/vnd.firstbad.verdict+json"

Outcome = Literal["wrong", "crash", "clean", "other", "skipped", "error"]
Evidence = Literal["live", "stand-in", "recorded"]

MEANINGS: dict[Outcome, str] = {
    "wrong": "ran, and differs by more than rounding explains",
    "crash": "the failure under study was raised",
    "clean": "ran and agreed",
    "other": "a different failure came first, so this says nothing about the bug",
    "skipped": "needs hardware or a package that is absent",
    "error": "firstbad or the set-up failed",
}
BUG_SHOWED = ("wrong", "crash")


@dataclass(frozen=True)
class Run:
    """One notebook in one environment. The kernel fills in the verdict, and the sweep the rest."""

    outcome: Outcome
    detail: str = ""
    evidence: Evidence | None = None  # None when nothing ran
    stands_in_for: str = ""  # the part that a stand-in replaces
    real_part: dict[str, str] = field(default_factory=dict)  # how far that part got: release, outcome, detail
    hardware: dict[str, str] = field(default_factory=dict)  # of a recorded run: date, gpu, driver
    fix_verified: bool | None = None
    package: str = ""  # the one whose releases the notebook studies
    versions: dict[str, str] = field(default_factory=dict)
    torch_source: str = ""  # whose build it is, such as conda-forge or PyPI
    instruction_set: str = ""  # the vector instructions that Inductor picks there
    error: float | None = None
    rounding: float | None = None
    fixed_error: float | None = None
    curve_axis: str = ""
    curve: dict[str, float | None] = field(default_factory=dict)  # None where the run raised
    notebook: str = ""
    title: str = ""
    environment: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    reused: bool = False  # an earlier sweep made it, and nothing has changed since
    origin: str = ""  # in a merged report, where it came from
    page: str | None = None  # the rendered notebook, relative to results.json

    @property
    def release(self) -> str:
        """The studied package and its version or, where none was imported, the environment."""
        version = self.versions.get(self.package)
        return f"{self.package} {version}" if version else self.environment

    def to_json(self) -> dict[str, Any]:
        return json_safe({**asdict(self), "curve": list(self.curve.items())})  # a notebook sorts its keys

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Run":
        versions = {name: str(version) for name, version in data.get("versions", {}).items()}
        run = convert({**data, "versions": versions, "curve": dict(data.get("curve", []))}, cls)
        if run.real_part and run.real_part["outcome"] not in MEANINGS:
            raise ValueError("its real part has no outcome")
        return run


@dataclass(frozen=True)
class Culprit:
    module: str | None  # its name in named_modules(); "" is the model itself
    ops: list[str]
    source: str | None  # file:line
    code: str = ""  # the text of that line
    outcome: Outcome = "wrong"  # what these operations do on their own
    detail: str = ""
    stage: str | None = None
    minimal: bool = True  # False when this is only the smallest region that is proven
    step: int | None = None  # of decoding; 0 is the prompt
    in_backward: bool = False  # the forward pass of these operations is right, and their backward is not
    cost: float | None = None  # of a lossy layer: the relative error at the outputs when it alone is lossy


@dataclass(frozen=True)
class Workaround:
    text: str  # code to paste
    verified: bool
    summary: str = ""
    error: float | None = None  # of the whole model, with the workaround


@dataclass(frozen=True)
class Repro:
    script: str
    confirmed: bool  # it exited 1 in a fresh process
    output: str = ""
    values_file: str | None = None  # set when only the user's real values show the bug
    values: bytes = field(default=b"", repr=False)
    holds_code: bool = False  # a part of the model's own source


def convert[T](data: Any, kind: type[T]) -> T:
    """Stored JSON as that dataclass, or a ValueError that names the field. A later release's fields pass."""
    import msgspec

    return msgspec.convert(data, kind, strict=False)  # which also reads "inf" and "nan"


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as the strings that float() reads."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def json_text(**content: Any) -> str:
    return json.dumps({"format": FORMAT, **json_safe(content)}, indent=1, ensure_ascii=False) + "\n"


def write_json(path: Path, **content: Any) -> None:
    path.write_text(json_text(**content), encoding="utf-8")


def check_format(data: dict[str, Any], path: Path) -> dict[str, Any]:
    if data["format"] > FORMAT:
        raise SetupError(f"{path} has format {data['format']}, from a newer firstbad. Upgrade to read it.")
    return data


def read_results(path: Path) -> list[Run]:
    try:
        data = check_format(json.loads(path.read_bytes()), path)
        return [Run.from_json(run) for run in data["runs"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{path} cannot be read as firstbad results ({error}).") from error


# The releases that this process really runs.

WATCHED = (
    "torch", "transformers", "numpy", "triton", "onnx", "onnxscript", "onnxruntime",
    "tensorrt", "tensorrt-rtx", "torch-tensorrt",
)  # fmt: skip


def imported_versions(*packages: str) -> dict[str, str]:
    """Versions as the imported modules state them, which is not always what an installer was asked for."""
    versions = {"python": platform.python_version()}
    for package in (*WATCHED, *packages, *os.environ.get("FIRSTBAD_PACKAGES", "").split()):
        version = getattr(sys.modules.get(package.replace("-", "_")), "__version__", None)
        if version:
            versions[package] = str(version)
    return versions
