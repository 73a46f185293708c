"""Inputs from a file. Nothing in one is run or unpickled, but for torch's weights-only reader."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from firstbad.errors import CALLS, INPUT_BYTES, SetupError, not_installed
from firstbad.judge.leaves import as_numpy, leaves

Inputs = tuple[Any, ...] | dict[str, Any]  # of one call


def read_inputs(path: Path, as_torch: bool) -> list[Inputs]:
    """Those of each call. Arrays with no names of their own go by position."""
    kind = path.suffix.lower()
    if kind not in READERS:
        raise SetupError(f"{path.name} is not a file of inputs. Give one of {', '.join(READERS)}.")
    if kind in (".pt", ".pth") and (absent := not_installed("torch")):
        raise SetupError(f"{path.name} needs torch to be read. {absent}")
    reader, writer = READERS[kind]
    try:
        INPUT_BYTES.check(_unpacked_size(path), path.name)
        calls = reader(path, as_torch)
        if not (calls and all(calls)):
            raise ValueError("it holds none")
        CALLS.check(len(calls), path.name)  # before each is converted
        return [_converted(_by_position(each), as_torch) for each in calls]
    except SetupError:
        raise
    except Exception as error:
        reason = (
            str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        )  # the rest may advise unpickling it
        raise SetupError(
            f"{path.name} cannot be read as inputs ({reason}). Write it with {writer}."
        ) from error


def beside(model: Any, own_inputs: Any, calls: list[Inputs]) -> list[Inputs]:
    """Inputs from a file, on the device of the model's own inputs or, if it has none, of its weights."""
    import torch
    from torch.utils._pytree import tree_map_only

    weights = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    tensors = (x for x in (*leaves(own_inputs).values(), *weights) if torch.is_tensor(x) and not x.is_meta)
    device = next((x.device for x in tensors if not x.is_cpu), None)
    return tree_map_only(torch.Tensor, lambda x: x.to(device), calls) if device else calls


def _unpacked_size(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(each.file_size for each in archive.infolist())


def _numpy(path: Path, _: bool) -> list[Inputs]:
    stored = np.load(path)
    return [(stored,) if isinstance(stored, np.ndarray) else dict(stored)]


def _safetensors(path: Path, as_torch: bool) -> list[Inputs]:
    from safetensors import safe_open

    with safe_open(path, "pt" if as_torch else "np") as stored:
        return [{name: stored.get_tensor(name) for name in stored.keys()}]  # noqa: SIM118  it is no dict


def _torch(path: Path, _: bool) -> list[Inputs]:
    import torch

    stored = torch.load(path, weights_only=True, map_location=None if torch.cuda.device_count() else "cpu")
    if isinstance(stored, list) and all(isinstance(each, tuple | dict) for each in stored):
        return stored
    return [
        stored
        if isinstance(stored, dict)
        else tuple(stored)
        if isinstance(stored, list | tuple)
        else (stored,)
    ]


def _polygraphy(path: Path, _: bool) -> list[Inputs]:
    def decode(stored: dict[str, str]) -> Any:
        if "tensor" not in stored:
            return np.load(io.BytesIO(base64.b64decode(stored["array"])))
        if absent := not_installed("torch"):
            raise SetupError(f"{path.name} holds torch's tensors. {absent}")
        import torch

        return torch.load(io.BytesIO(base64.b64decode(stored["tensor"])), "cpu", weights_only=True)

    return [{name: decode(each) for name, each in feed.items()} for feed in json.loads(path.read_bytes())]


def _by_position(inputs: Inputs) -> Inputs:
    """numpy.savez names its arguments arr_0, arr_1 and so on."""
    if isinstance(inputs, dict) and inputs.keys() == {f"arr_{at}" for at in range(len(inputs))}:
        return tuple(inputs[f"arr_{at}"] for at in range(len(inputs)))
    return inputs


def _converted(inputs: Inputs, as_torch: bool) -> Inputs:
    def convert(value: Any) -> Any:
        if not as_torch:
            return as_numpy(value)
        import torch

        return torch.from_numpy(as_numpy(value)) if isinstance(value, np.ndarray) else value

    if isinstance(inputs, Mapping):
        return {name: convert(value) for name, value in inputs.items()}
    return tuple(map(convert, inputs))


READERS = {
    ".npy": (_numpy, "numpy.save"),
    ".npz": (_numpy, "numpy.savez"),
    ".safetensors": (_safetensors, "safetensors' save_file"),
    ".pt": (_torch, "torch.save, as a tensor or a plain tuple or dict of tensors"),
    ".pth": (_torch, "torch.save, as a tensor or a plain tuple or dict of tensors"),
    ".json": (_polygraphy, "Polygraphy's --save-inputs"),
}
