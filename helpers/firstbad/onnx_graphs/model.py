"""The user's whole .onnx file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firstbad.errors import SetupError
from firstbad.locate.backend import Backend
from firstbad.locate.failure import Failure
from firstbad.locate.graph import Graph, Problem
from firstbad.locate.leaves import as_numpy
from firstbad.locate.trial import Trial
from firstbad.onnx_graphs.graph import OnnxGraph
from firstbad.onnx_graphs.net import Net, Port
from firstbad.onnx_graphs.pairing import pair_ports
from firstbad.onnx_graphs.problem import OnnxProblem
from firstbad.onnx_graphs.reference import Feed

RANDOM = {
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
}
DYNAMIC_SIZE = 8


class OnnxModel(OnnxProblem):
    is_dynamic = False  # an .onnx file needs no word on its shapes

    def __init__(self, path: Path, reference: Path | None, given: Sequence[Any] | None) -> None:
        self._net = net = Net.load(path)
        theirs = Net.load(reference, sharing=net) if reference else net
        if (len(net.inputs), len(net.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
            raise SetupError(
                "The reference has another number of inputs or outputs. Give one of the same model."
            )
        self._made_up = given is None
        feeds = [_fitted(feed, net.inputs) for feed in given or [_example(net.inputs)]]
        inputs = pair_ports(list(net.inputs), list(theirs.inputs))
        their_feeds = [{inputs[name]: value for name, value in feed.items()} for feed in feeds]
        counterparts = list(pair_ports(net.outputs, theirs.outputs).values())
        super().__init__(path, feeds, net.outputs, theirs, their_feeds, counterparts)

    def check_reference(self) -> None:
        if random := RANDOM & {proto.op_type for proto in (*self._net.protos, *self.reference.protos)}:
            raise SetupError(
                f"The model is random ({min(random)}), so no backend is to blame. Export it in eval mode."
            )
        try:
            self.expected()
        except Exception as error:
            advice = (
                "Pass --inputs, as these were made up." if self._made_up else "Check the file and its inputs."
            )
            reason = str(Failure.of(error)).rstrip(".")
            raise SetupError(f"The reference fails even unoptimised, with {reason}. {advice}") from error

    def check_repeats(self) -> None:
        """Its operations have shown that it is not random."""

    def notes(self) -> list[str]:
        notes = ["The inputs were made up. Pass real ones with --inputs."] * self._made_up
        same = "The reference is the same file, unoptimised, so a fault of the exporter cannot show."
        return notes + [same] * (self._net is self.reference)

    def graph(self, call: int, backend: Backend) -> Graph:
        return OnnxGraph(self._net, self.reference, self.reference_feeds)

    def watch_modules(self, backend: Backend) -> Mapping[str, Trial]:
        return {}

    def has_module(self, name: str) -> bool:
        return False

    def called_by(self, module: str) -> Sequence[str]:
        return ()

    def part(self, module: str) -> Callable[[], Problem]:
        return lambda: self


def _example(ports: Mapping[str, Port]) -> Feed:
    generator, feed = np.random.default_rng(0), {}
    for name, port in ports.items():
        if port.dims is None or not port.dtype:
            raise SetupError(f"The file does not give the shape of {name!r}. Pass --inputs.")
        shape = [
            dim if isinstance(dim, int) and dim >= 0 else DYNAMIC_SIZE if at else 1
            for at, dim in enumerate(port.dims)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.dtype)
        if "mask" in name.lower():
            feed[name] = np.ones(shape, dtype)
        else:
            values = (
                generator.integers(0, 2, shape) if dtype.kind in "biu" else generator.standard_normal(shape)
            )
            feed[name] = np.asarray(values).astype(dtype)
    return feed


def _fitted(given: Feed | tuple[Any, ...], ports: Mapping[str, Port]) -> Feed:
    if isinstance(given, tuple) and len(given) != len(ports):
        raise SetupError(
            f"The model takes {list(ports)}, but the inputs are {len(given)} arrays with no names."
        )
    named = zip(ports, given, strict=True) if isinstance(given, tuple) else given.items()
    feed = {name: as_numpy(value) for name, value in named}
    if feed.keys() != ports.keys():
        raise SetupError(
            f"The model takes {list(ports)}, but the inputs are {list(feed)}. Save them by its names."
        )
    for name, port in ports.items():
        value, dtype = feed[name], onnx.helper.tensor_dtype_to_np_dtype(port.dtype)
        if value.dtype != dtype:
            raise SetupError(f"Input {name!r} is {value.dtype}, but the model takes {dtype}. Convert it.")
        dims = value.shape if port.dims is None else port.dims
        if len(dims) != value.ndim or any(
            isinstance(a, int) and 0 <= a != b for a, b in zip(dims, value.shape, strict=True)
        ):
            raise SetupError(
                f"Input {name!r} has shape {list(value.shape)}, but the model takes {list(dims)}."
            )
    return {name: feed[name] for name in ports}
