"""The one error that is shown without a traceback, and the limits on input that raise it."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec

NO_COMPILER = (
    "torch.compile needs a C++ compiler, and none was found. "
    "Install one (`apt install g++`, or `xcode-select --install` on macOS), or point CXX at yours."
)
# As in pyproject.toml. Messages name the packages too, since a kernel has the helpers without their metadata.
EXTRAS = {
    "onnx": "onnx ml-dtypes onnx-ir onnxscript onnxruntime",
    "huggingface": "transformers",
    "dask": "distributed",
    "lab": "jupyterlab ipywidgets",
    "tensorrt-rtx": "tensorrt-rtx polygraphy",
    "tensorrt": "tensorrt polygraphy",
}


class SetupError(Exception):
    """The input or the machine is at fault, not the model. The message names the cause and the next step."""


def unknown(kind: str, name: str, known: Iterable[str], advice: str = "") -> SetupError:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listing = f" Choose from: {', '.join(choices)}." if choices else ""
    return SetupError(f"There is no {kind} {name!r}.{guess}{listing} {advice}".strip())


def not_installed(*modules: str) -> str:
    """What is absent of those, and the command that installs it. Empty if they are all there."""
    absent = [name.replace("_", "-") for name in dict.fromkeys(modules) if not find_spec(name)]
    if not absent:
        return ""
    extras = [next((x for x in EXTRAS if name in EXTRAS[x].split()), "") for name in absent]
    packages = " ".join(EXTRAS.get(extra, name) for extra, name in zip(extras, absent, strict=True)).split()
    if "torch-tensorrt" in packages and "torch" not in absent:  # or pip would take another torch for it
        from importlib import metadata

        packages.append(f"torch=={metadata.version('torch').partition('+')[0]}")
    named = ",".join(dict.fromkeys(filter(None, extras)))
    which = f" It comes with the extra firstbad[{named}]." if extras[0] else ""
    return f"{absent[0]} is not installed.{which} Run `pip install {' '.join(dict.fromkeys(packages))}`."


# How much firstbad takes. Each limit is checked before the work that it would make hopeless.


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    advice: str

    def check(self, amount: int, subject: str) -> None:
        if amount > self.most:
            raise SetupError(
                f"{subject} has {amount:,} {self.unit}, and the limit is {self.most:,}. {self.advice}"
            )


INPUT_BYTES = Limit(2**34, "bytes", "A few rows of a batch are enough.")
MADE_UP_BYTES = Limit(2**30, "bytes", "Export it with smaller or dynamic shapes, or pass --inputs.")
CALLS = Limit(1_000, "calls", "Keep those that show the fault.")
ONNX_BYTES = Limit(2**31 - 1, "bytes", "No protobuf can hold more: save its weights as external data.")
ONNX_NODES = Limit(500_000, "nodes", "Cut out a part with onnx.utils.extract_model.")
TEXT_BYTES = Limit(2**28, "bytes", "Check the path, or clear a notebook's outputs.")
