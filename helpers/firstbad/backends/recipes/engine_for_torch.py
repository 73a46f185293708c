"""An engine for torch's ONNX export, called as the model is."""

import tempfile
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from firstbad.backends.recipes.engine import Engine


class OnTensorRT:
    def __init__(self, program: Any, weak: bool = False) -> None:
        self.graph = program.model.graph
        with tempfile.TemporaryDirectory() as folder:
            program.save(f"{folder}/model.onnx")
            self.engine = Engine(f"{folder}/model.onnx", weak)

    def feed(self, args: Any, kwargs: Any) -> dict[str, Any]:
        tensors = [x.detach().cpu().contiguous() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        return dict(zip((value.name for value in self.graph.inputs), tensors, strict=False))

    def build(self, calls: Any, **settings: Any) -> "OnTensorRT":
        """`calls` are (args, kwargs) pairs that span the shapes to build for."""
        self.engine.build([self.feed(*call) for call in calls], **settings)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        return [torch.as_tensor(x) for x in self.engine.run(None, self.feed(args, kwargs))]
