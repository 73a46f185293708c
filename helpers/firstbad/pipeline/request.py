"""What was asked of `diagnose`, and the model that it comes to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from firstbad.backends import backend_for
from firstbad.errors import CALLS, SetupError, not_installed
from firstbad.judge.outcomes import shorten
from firstbad.models import existing, is_onnx, is_pretrained
from firstbad.models.inputs import beside, read_inputs
from firstbad.models.load import as_calls, as_module, load_torch
from firstbad.search.contracts import Backend, Model
from firstbad.workers import runs_in_place


@dataclass(frozen=True)
class Request:
    model: Any
    args: Any
    kwargs: Mapping[str, Any] | None
    backend: Backend
    dtype: str | None
    reference: Any
    inputs: str | Path | None
    scratch: Path  # removed by the caller, whatever becomes of the processes that write there
    backend_is_named: bool = True  # false if it is the default
    locate_only: bool = False
    verdict_only: bool = False
    timeout: float | None = None
    gradients: bool | None = None
    budget: float | None = None

    @property
    def is_named(self) -> bool:
        return isinstance(self.model, str | Path)

    @property
    def is_file(self) -> bool:
        """An .onnx file, for which torch is never imported."""
        return is_onnx(self.model)

    @property
    def is_against_torch(self) -> bool:
        return self.is_file and self.reference is not None and not is_onnx(self.reference)

    @property
    def imports(self) -> list[str]:
        """What every trial needs."""
        own = ["firstbad.subjects.onnx.onnx_model"] if self.is_file else ["torch._inductor.codecache"]
        return [*own, *self.backend.needs()]

    @property
    def label(self) -> str:
        if self.is_named:
            return shorten(str(self.model))
        return getattr(self.model, "__name__", type(getattr(self.model, "_orig_mod", self.model)).__name__)

    def absent(self) -> str:
        """What is not installed, and how to install it."""
        own = ["onnx", "onnx_ir", "onnxruntime"] if self.is_file else ["torch"]
        own += ["transformers"] * (self.is_named and is_pretrained(str(self.model)))
        own += ["torch", "onnxscript"] * self.is_against_torch
        return not_installed(*own, *self.backend.needs())

    def load(self) -> Model:
        return self._load_onnx() if self.is_file else self._load_torch()

    def _load_onnx(self) -> Model:
        from firstbad.subjects.onnx.onnx_model import OnnxModel

        if self.dtype:
            raise SetupError("An .onnx file has its dtypes built in. Leave out --dtype, or export it again.")
        given = self.kwargs if isinstance(self.args, tuple) and not self.args else self.args
        calls = read_inputs(existing(self.inputs), as_torch=False) if self.inputs else given
        feeds = [] if calls is None else calls if isinstance(calls, list) else [calls]
        if not all(isinstance(feed, Mapping | tuple) for feed in feeds):
            raise SetupError(
                "The inputs of an .onnx file must be a dict or tuple of arrays, or a list of those."
            )
        CALLS.check(len(feeds), "The list of inputs")
        if self.is_against_torch:
            return self._load_beside_torch(feeds)
        return OnnxModel(
            existing(self.model), existing(self.reference) if self.reference else None, feeds or None
        )

    def _load_beside_torch(self, feeds: list[Any]) -> Model:
        from firstbad.subjects.file_against_torch import AgainstTorch, as_torchs
        from firstbad.subjects.onnx.net import Net

        net = Net.load(path := existing(self.model))
        original = self.of_the_original()._load_torch(
            lambda module: [as_torchs(x, net, module) for x in feeds]
        )
        return AgainstTorch(path, net, original, self.scratch)

    def of_the_original(self) -> "Request":
        """To export the torch model that an .onnx file is judged against, and run that."""
        backend = backend_for("onnxruntime", onnx_file=False)
        own = {"args": (), "kwargs": None, "inputs": None, "reference": None, "budget": None}
        return replace(self, model=self.reference, backend=backend, **own)  # type: ignore[arg-type]

    def _load_torch(self, other_inputs: Callable[[Any], list[Any]] = lambda _: []) -> Any:
        import torch

        from firstbad.subjects.torch.model import TorchModel, Uncompiled, mark_varying
        from firstbad.subjects.torch.problem import cast
        from firstbad.subjects.torch.state import private_copy
        from firstbad.torch_compat import load_compilers

        load_compilers()
        if self.reference is not None:
            raise SetupError(
                "A torch model is judged against itself in eager. --reference is for .onnx files."
            )
        model, inputs = load_torch(str(self.model)) if self.is_named else (self.model, self.args)
        if self.inputs:
            inputs = beside(model, inputs, read_inputs(existing(self.inputs), as_torch=True))
        elif self.is_named and (self.kwargs or not (isinstance(self.args, tuple) and not self.args)):
            inputs = self.args
        plain = Uncompiled(model)
        module = as_module(plain.model)
        calls = mark_varying(as_calls(other_inputs(module) or inputs, self.kwargs))
        if self.dtype and not self.backend.traits.sets_dtype:
            module, calls = cast(
                private_copy(module) if runs_in_place() else module, calls, getattr(torch, self.dtype)
            )
        if self.backend.name == "decode":
            from firstbad.subjects.decoding.loops import with_a_start_token

            calls = [with_a_start_token(module, call) for call in calls]
        loaded = TorchModel(module, calls, stateless=self.backend.traits.stateless)
        loaded.compiled_with, loaded.uncompiling = plain.settings, plain.code
        return loaded
