"""repro.py for an ONNX graph: a few make_node calls, with seeded values."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firstbad.locate.backend import Backend
from firstbad.locate.graph import Draft, Node
from firstbad.locate.scripts import SEEDS, render_script, split_imports
from firstbad.locate.stand_ins import number_source, sketch
from firstbad.locate.tolerances import Check
from firstbad.locate.trial import Trial
from firstbad.onnx_graphs.net import Net
from firstbad.onnx_graphs.problem import OnnxProblem

VALUES_FILE = "values.npz"
LOAD = f'np.load(Path(__file__).with_name("{VALUES_FILE}"))'
MOST_SETTINGS = 8


def drafts(
    problem: OnnxProblem,
    pairs: Mapping[str, str],
    own_reference: bool,
    backend: Backend,
    nodes: Sequence[Node],
) -> Iterator[Draft]:
    model = problem.model
    assert isinstance(model, Net)
    weights = dict(model.weights)
    # The reference shares each weight that it has in common with the model, whatever it is called there.
    theirs = {}
    for name, array in problem.reference.weights.items():
        twins = (key for key in (name, *weights) if key in weights and _equal(weights[key], array))
        theirs[name] = next(twins, f"reference {name}")
        weights.setdefault(theirs[name], array)
    inputs = {
        f"{name} in call {at}": value for at, feed in enumerate(problem.feeds) for name, value in feed.items()
    }
    keys = {name: f"value_{at}" for at, name in enumerate(weights | inputs)}

    def draft(seed: int, real: Mapping[str, np.ndarray]) -> Draft:
        def entry(name: str, key: str, is_weight: bool) -> str:
            if key in real:
                return f"{name!r}: {LOAD}[{keys[key]!r}],"
            return f"{name!r}: {_array_source((weights | inputs)[key], seed, is_weight)},"

        lines = [f"rng = np.random.default_rng({seed})", "WEIGHTS = {"]
        lines += [f"    {entry(name, name, True)}" for name in weights]
        lines += ["}", "FEEDS = ["]
        for at, feed in enumerate(problem.feeds):
            lines += [
                "    {",
                *(f"        {entry(name, f'{name} in call {at}', False)}" for name in feed),
                "    },",
            ]
        values = "\n".join([*lines, "]"])
        stored = {keys[key]: array for key, array in real.items()}

        def made() -> OnnxProblem:
            names: dict[str, Any] = {"np": np, "stored": stored}
            exec(values.replace(LOAD, "stored"), names)
            found, feeds = names["WEIGHTS"], names["FEEDS"]
            return OnnxProblem(
                replace(model, weights={name: found[name] for name in model.weights}),
                feeds,
                problem.names,
                replace(problem.reference, weights={name: found[key] for name, key in theirs.items()}),
                [{pairs[name]: value for name, value in feed.items()} for feed in feeds],
                problem.counterparts,
            )

        def script(trial: Trial, check: Check) -> str:
            imports, recipe = split_imports(backend.script(False))
            imports += ["import onnx", "import onnxruntime"]
            imports.append("from onnx import TensorProto, helper, numpy_helper")
            helpers, _, recipe = recipe.rpartition("\n\n\n")
            recipe = re.sub(r"\bcalls\b", "FEEDS", recipe)
            ours = {name: name for name in model.inputs}
            graphs = {"faulty": _graph_source(model, {name: name for name in model.weights}, model.outputs)}
            if not own_reference:
                graphs["reference"] = _graph_source(problem.reference, theirs, problem.reference.outputs)
                ours = {
                    theirs_: name for name, theirs_ in pairs.items() if theirs_ in problem.reference.inputs
                }
            same_inputs = ours == {name: name for name in model.inputs}
            places = [problem.reference.outputs.index(name) for name in problem.counterparts]
            same_outputs = places == list(range(len(problem.reference.outputs)))
            return render_script(
                "onnx.jinja",
                trial,
                check.tolerances,
                backend,
                nodes,
                imports=imports,
                values=values,
                graphs=graphs,
                reference_inputs=None if same_inputs else ours,
                counterparts=None if same_outputs else places,
                opsets=dict(model.opsets),
                ir_version=max(model.ir_version, 4),
                helpers=helpers,
                recipe=re.sub(r"^compiled = ", "return ", recipe, flags=re.MULTILINE),
                values_file=VALUES_FILE if real else None,
            )

        return Draft(made, script, partial(_save, stored) if real else None)

    yield from (draft(seed, {}) for seed in range(SEEDS))
    private = {name: array for name, array in weights.items() if not _is_setting(array)}
    yield from (draft(0, real) for real in [inputs, private] * bool(inputs and private) + [inputs | private])


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)


def _save(stored: dict[str, Any], folder: Path) -> str:
    np.savez(folder / VALUES_FILE, **stored)
    return VALUES_FILE


def _is_setting(array: np.ndarray) -> bool:
    """Shapes, axes, exponents and epsilons are part of the code. A learned number is not so round."""
    if array.size > MOST_SETTINGS or array.ndim > 1:
        return False
    if array.dtype.kind in "biu":
        return True
    tolerance = np.finfo(array.dtype).eps if array.dtype.kind == "f" else 0

    def is_round(number: float) -> bool:
        near = (math.isclose(x, float(f"{x:.2g}"), rel_tol=4 * tolerance) for x in (number, number * number))
        return not 1e-30 < abs(number) < 1e30 or any(near)

    return array.dtype.kind == "f" and all(map(is_round, array.reshape(-1).tolist()))


def _array_source(array: np.ndarray, seed: int, is_weight: bool) -> str:
    shape, dtype = array.shape, f'"{array.dtype.name}"'
    # An integer vector among the inputs of a piece is usually a shape, which nothing else can stand in for.
    if _is_setting(array) and (
        is_weight or (array.dtype == np.int64 and array.size <= 6 and abs(array).max(initial=0) < 100)
    ):
        numbers = [
            number_source(float(str(x))) if array.dtype.kind == "f" else repr(x.item())
            for x in array.reshape(-1)
        ]
        return f"np.array({'[' + ', '.join(numbers) + ']' if array.ndim else numbers[0]}, {dtype})"
    found = sketch(array, seed)
    numbers = [number_source(each) for each in found.numbers]
    match found.kind:
        case "full":
            return f"np.full({shape}, {numbers[0]}, {dtype})"
        case "tril" | "triu":
            code = f"np.where(np.{found.kind}(np.ones({shape}), {numbers[0]}), {numbers[1]}, {numbers[2]})"
        case "mask":
            code = f"np.where(rng.random({shape}) < {numbers[0]}, {numbers[1]}, {numbers[2]})"
        case "count":
            code = f"np.broadcast_to(np.arange({shape[-1]}), {shape})"
        case "distinct":
            count = found.numbers[1] - found.numbers[0] + 1
            code = f"{numbers[0]} + rng.choice({count}, {shape}, replace=False)"
        case "integers":
            code = f"rng.integers({numbers[0]}, {numbers[1]}, {shape}, endpoint=True)"
        case "normal":
            code = f"rng.normal(0, {numbers[0]}, {shape}).clip({numbers[1]}, {numbers[2]})"
        case _:
            code = f"rng.uniform({numbers[0]}, {numbers[1]}, {shape})"
    return f"np.array({code}, {dtype})"


def _graph_source(net: Net, weights: Mapping[str, str], outputs: Sequence[str]) -> dict[str, Any]:
    type_name = onnx.TensorProto.DataType.Name
    inputs = [
        f"helper.make_tensor_value_info({name!r}, TensorProto.{type_name(port.dtype)}, {port.dims})"
        for name, port in net.inputs.items()
    ]
    return {
        "nodes": list(map(_node_source, net.protos)),
        "inputs": inputs,
        "outputs": [
            f"helper.make_tensor_value_info({name!r}, TensorProto.{type_name(net.output_types[name])}, None)"
            if name in net.output_types
            else f"onnx.ValueInfoProto(name={name!r})"
            for name in outputs
        ],
        "weights": dict(weights),
    }


def _node_source(proto: onnx.NodeProto) -> str:
    attributes = {
        each.name: _attribute_source(onnx.helper.get_attribute_value(each)) for each in proto.attribute
    }
    settings = [
        f"{name}={text}" if name.isidentifier() else f"**{{{name!r}: {text}}}"
        for name, text in attributes.items()
    ]
    settings += [f"domain={proto.domain!r}"] * bool(proto.domain)
    wiring = map(repr, (proto.op_type, list(proto.input), list(proto.output)))
    return f"helper.make_node({', '.join([*wiring, *settings])})"


def _attribute_source(value: Any) -> str:
    match value:
        case list():
            return f"[{', '.join(map(_attribute_source, value))}]"
        case onnx.GraphProto():
            return f"onnx.parser.parse_graph({onnx.printer.to_text(value)!r})"
        case onnx.TensorProto():
            return f"numpy_helper.from_array({_array_source(onnx.numpy_helper.to_array(value), 0, True)})"
        case bytes():
            return repr(value.decode(errors="replace"))
        case float():
            return number_source(float(str(np.float32(value))))
    return repr(value)
