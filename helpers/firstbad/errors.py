"""The one error that is shown without a traceback."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec

NO_COMPILER = (
    "torch.compile needs a C++ compiler, and none was found. "
    "Install one (`apt install g++`, or `xcode-select --install` on macOS), or point CXX at yours."
)
# As in pyproject.toml. Messages name the packages too, since a kernel has the helpers without their metadata.
EXTRAS = {
    "onnx": "onnx onnx-ir onnxscript onnxruntime",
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
