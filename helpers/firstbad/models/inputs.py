"""Inputs from a file: NumPy's .npz, or the JSON that Polygraphy's --save-inputs writes."""

import base64
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from firstbad.errors import SetupError

Feed = dict[str, np.ndarray]


def read_inputs(path: Path) -> list[Feed]:
    """One feed for each call. Nothing in the file is unpickled."""
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path) as arrays:
                return [dict(arrays)]
        if path.suffix.lower() == ".json":
            feeds = json.loads(path.read_bytes())
            return [{name: _array(each) for name, each in feed.items()} for feed in feeds] or _nothing()
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        advice = "Write it with numpy.savez, or with Polygraphy's --save-inputs."
        raise SetupError(f"{path.name} cannot be read as inputs ({error}). {advice}") from error
    raise SetupError(f"{path.name} is not an .npz or .json file. Save the inputs with numpy.savez.")


def _nothing() -> Any:
    raise ValueError("it holds none")


def _array(stored: dict[str, Any]) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(stored["array"])))
