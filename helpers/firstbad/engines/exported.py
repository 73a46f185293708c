"""An engine for torch's ONNX export, called as the model is."""

import tempfile
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from firstbad.engines.engine import Engine


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class OnTensorRT:
    def __init__(self, program: Any, **how: Any) -> None:
        self.graph = program.model.graph
        with tempfile.TemporaryDirectory() as folder:
            program.save(f"{folder}/model.onnx")
            self.engine = Engine(f"{folder}/model.onnx", **how)

    def feed(self, args: Any, kwargs: Any) -> dict[str, Any]:
        arrays = [to_numpy(x) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        return dict(zip((value.name for value in self.graph.inputs), arrays, strict=False))

    def build(self, calls: Any, **settings: Any) -> "OnTensorRT":
        """`calls` are (args, kwargs) pairs that span the shapes to build for."""
        self.engine.build([self.feed(*call) for call in calls], **settings)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        home = next((x.device for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)), "cpu")
        return [to_torch(x).to(home) for x in self.engine.run(None, self.feed(args, kwargs))]
