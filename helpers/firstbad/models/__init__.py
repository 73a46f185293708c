"""Models, their inputs and their caches. This file tells which form of MODEL a name is, and loads nothing."""

from pathlib import Path
from typing import Any

from firstbad.errors import SetupError


def is_onnx(model: Any) -> bool:
    return (
        isinstance(model, str | Path)
        and str(model).lower().endswith(".onnx")
        and not str(model).startswith("hf:")
    )


def is_pretrained(name: str) -> bool:
    return name.startswith("hf:") or (Path(name).expanduser() / "config.json").is_file()


def existing(path: str | Path) -> Path:
    found = Path(path).expanduser().absolute()
    if not found.is_file():
        raise SetupError(f"There is no file {path}. Check the path.")
    return found
