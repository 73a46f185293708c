"""An .onnx file, judged against the torch model that it was exported from.

The verdict is against eager. A fresh export stands for the model's insides, so that a fault can be located.
"""

import contextlib
import inspect
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.leaves import SideEffect, as_numpy, is_array, leaves
from firstbad.judge.outcomes import Verdict, raise_if_of_the_machine
from firstbad.search.trials import Runner
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.onnx_model import OnnxModel
from firstbad.subjects.onnx.onnx_problem import OnnxProblem
from firstbad.subjects.onnx.pairing import pair_ports
from firstbad.subjects.onnx.unoptimised import Unoptimised
from firstbad.subjects.torch.model import TorchModel
from firstbad.subjects.torch.problem import Call
from firstbad.subjects.torch.state import fresh, restoring


def as_torchs(feed: Any, net: Net, module: torch.nn.Module) -> Any:
    """Inputs that were given for the file."""
    if isinstance(feed, Mapping) and not feed.keys() <= inspect.signature(module.forward).parameters.keys():
        feed = tuple(feed[name] for name in net.inputs) if feed.keys() == net.inputs.keys() else feed
    dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)

    def convert(value: Any) -> torch.Tensor:
        tensor = torch.from_numpy(as_numpy(value)) if isinstance(value, np.ndarray) else value
        return tensor.to(dtype) if dtype and tensor.dtype == torch.float16 else tensor

    return tuple(map(convert, feed)) if isinstance(feed, tuple) else {k: convert(x) for k, x in feed.items()}


class AgainstTorch(OnnxModel):
    def __init__(self, path: Path, net: Net, original: TorchModel, scratch: Path) -> None:
        self.original = original
        original.check_reference()
        calls = [_named_tensors(original.model, call) for call in original.calls]
        eager = original.expected()[0].eager
        outputs = [name for name, x in eager.items() if is_array(x) and not isinstance(name, SideEffect)]
        outputs_by_word = _by_last_word(outputs)
        if len(net.inputs) != len(calls[0]) or len(net.outputs) > len(outputs):
            raise SetupError(
                f"The file takes {list(net.inputs)} and returns {net.outputs}, but the model is called with "
                f"{list(calls[0])} and returns {outputs}. Give its own model, or --inputs."
            )
        self._labels = {k: outputs_by_word[x] for k, x in pair_ports(net.outputs, [*outputs_by_word]).items()}
        self._left_out = [name for name in outputs if name not in self._labels.values()]
        exported = self._export(scratch / "reference.onnx", list(calls[0]), list(outputs_by_word))
        inputs = pair_ports(list(net.inputs), list(calls[0]))
        given = [{name: as_numpy(call[theirs]) for name, theirs in inputs.items()} for call in calls]
        self.not_exported = exported is None
        super().__init__(path, exported, given, net)

    def _export(self, path: Path, inputs: list[str], outputs: list[str]) -> Path | None:
        model, example = self.original, fresh(self.original.example())
        how = {
            "input_names": inputs,
            "output_names": outputs,
            "dynamic_shapes": model.dynamic_shapes(example),
        }
        try:
            with restoring(model.model), contextlib.redirect_stdout(io.StringIO()):
                torch.onnx.export(model.model, example.args, path, kwargs=example.kwargs, dynamo=True, **how)
        except Exception as error:
            raise_if_of_the_machine(error)
            return None
        return path

    def check_reference(self) -> None:
        """That of the torch model came first."""

    def check_repeats(self) -> None:
        self.original.check_repeats()

    def expected(self) -> list[Expected]:
        labels = self._labels.values()
        return [replace(x, eager={k: x.eager[k] for k in labels}) for x in self.original.expected()]

    def leaves_of(self, outputs: Sequence[Any]) -> dict[str, Any]:
        return {self._labels.get(name, name): leaf for name, leaf in super().leaves_of(outputs).items()}

    @cached_property
    def export_is_right(self) -> bool:
        return (
            not self.not_exported and Verdict.of(self.expected(), self._exports_results()).outcome == "clean"
        )

    def _exports_results(self) -> Iterator[Leaves]:
        session = Unoptimised(self.reference)
        for result in map(session.run, self.reference_feeds):
            yield self.leaves_of([result[name] for name in self.counterparts])

    def errs_like_the_export(self, runner: Runner) -> bool:
        if self.not_exported:
            return False
        against_it = OnnxProblem(
            self.path, self.feeds, self.names, self.reference, self.reference_feeds, self.counterparts
        )
        return runner.trial(against_it, full=True).outcome == "clean"

    def notes(self) -> list[str]:
        notes = [self.inputs_in_words()]
        if self._left_out:
            notes.append(f"Not compared, since the file returns no such output: {', '.join(self._left_out)}.")
        return notes


def _named_tensors(module: torch.nn.Module, call: Call) -> dict[str, torch.Tensor]:
    """In the order of an export's inputs, by the names of their parameters."""
    parameters = inspect.signature(getattr(module.forward, "written_as", module.forward)).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = {names[at] if at < len(names) else f"input_{at}": x for at, x in enumerate(call.args)}
    found = (item for name, x in (given | call.kwargs).items() for item in leaves(x, name).items())
    return {"_".join(re.findall(r"\w+", name)): x for name, x in found if torch.is_tensor(x)}


def _by_last_word(names: Sequence[str]) -> dict[str, str]:
    """An exporter calls `output['logits']` logits."""
    words = [re.findall(r"\w+", name)[-1] for name in names]
    is_telling = [word.isidentifier() and words.count(word) == 1 for word in words]
    return {words[at] if is_telling[at] else f"output_{at}": name for at, name in enumerate(names)}
