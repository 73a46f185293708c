"""repro.py for an ONNX graph: a few make_node calls, with seeded values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from firstbad.judge.outcomes import Verdict
from firstbad.judge.tolerances import Check
from firstbad.search.contracts import Backend, Draft, Node
from firstbad.search.recipe import Form
from firstbad.search.repro import SEEDS, render_script
from firstbad.search.stand_ins import LONGEST_LIST, numpy_source, sendable, withheld_in, written
from firstbad.subjects.onnx.net import Net
from firstbad.subjects.onnx.onnx_problem import OnnxProblem
from firstbad.subjects.onnx.spelling import Speller, exact_source, is_setting, shapes_read_by

VALUES_FILE = "values.npz"
LOAD = f'np.load(Path(__file__).with_name("{VALUES_FILE}"))'
IMPORTS = ["import onnx", "import onnxruntime", "from onnx import TensorProto, helper, numpy_helper"]
NAMES = {"np": np, "onnx": onnx, **{x: getattr(onnx, x) for x in ("TensorProto", "helper", "numpy_helper")}}
Arrays = Mapping[str, np.ndarray]


def drafts(
    problem: OnnxProblem,
    pairs: Mapping[str, str],
    own_reference: bool,
    backend: Backend,
    nodes: Sequence[Node],
) -> Iterator[Draft]:
    writer = _Writer(problem, pairs, own_reference, backend, nodes)
    for seed in range(SEEDS):
        yield writer.draft(seed, {})
        if writer.globals:
            yield writer.draft(seed, writer.globals)
    # Give away as little as possible: the inputs alone, the weights alone, and only then both.
    inputs, weights = writer.private_inputs, writer.private_weights
    for real in [inputs, weights, inputs | weights] if inputs and weights else [inputs | weights]:
        yield writer.draft(0, real | writer.globals)


class _Writer:
    def __init__(
        self,
        problem: OnnxProblem,
        pairs: Mapping[str, str],
        own_reference: bool,
        backend: Backend,
        nodes: Sequence[Node],
    ) -> None:
        assert isinstance(problem.model, Net)
        self.problem, self.model, self.reference = problem, problem.model, problem.reference
        self.pairs, self.own_reference, self.backend, self.nodes = pairs, own_reference, backend, nodes
        self.weights = dict(self.model.weights)
        # The reference shares each weight that it has in common with the model, whatever it is called there.
        self.theirs = {name: self._key_of(array, name) for name, array in self.reference.weights.items()}
        # Their names are for the script. The trial that goes before it keeps the file's.
        self.speller, plain = (Speller(self._hold, renames) for renames in (True, False))
        self.node_sources = [list(map(plain.node, net.protos)) for net in (self.model, self.reference)]

        arrays = [*self.weights.values(), *(x for feed in problem.feeds for x in _arrays(feed).values())]
        self.sizes = [size for array in arrays for size in array.shape]
        self.shapes = shapes_read_by(self.model)
        self.shapes |= {self.theirs.get(name, "") for name in shapes_read_by(self.reference)}
        self.private_weights = {
            f"weight_{at}": array
            for at, (name, array) in enumerate(self.weights.items())
            if not (self._is_a_shape(name, array) or is_setting(array, self.sizes))
        }
        self.private_inputs = {
            f"input_{call}_{key}": array
            for call, feed in enumerate(problem.feeds)
            for key, array in _arrays(feed).items()
        }
        self.recipe = backend.recipe(Form())
        self.definitions = self.recipe.standing_alone()
        withheld = withheld_in(self.definitions)
        scalars = {name: x for name, x in withheld.items() if isinstance(x, int | float | str)}
        self.globals = {name: np.array(value) for name, value in sendable(scalars).items()}
        words = (word for array in arrays if array.dtype == object for word in array.flat)
        self.words = [word for word in (*scalars.values(), *words) if isinstance(word, str) and len(word) > 3]

    def _key_of(self, array: np.ndarray, name: str) -> str:
        twins = (key for key in (name, *self.weights) if _equal(self.weights.get(key), array))
        key = next(twins, f"reference {name}")
        self.weights.setdefault(key, array)
        return key

    def _hold(self, array: np.ndarray) -> str:
        key = self._key_of(array, f"attribute {len(self.weights)}")
        return f"WEIGHTS[{self.speller.name(key)!r}]"

    def _is_a_shape(self, name: str, array: np.ndarray) -> bool:
        """Nothing else can stand in for one."""
        if array.dtype.kind != "i" or array.ndim > 1 or array.size > 2 * LONGEST_LIST:
            return False
        return name in self.shapes or (array.dtype == np.int64 and {*array.flat} <= {-1, 0, 1, *self.sizes})

    def _values(self, seed: int, real: Arrays) -> str:
        def source(key: str, array: np.ndarray, is_public: bool) -> str:
            if key in real:
                return f"{LOAD}[{key!r}]" + (".astype(object)" if array.dtype == object else "")
            return exact_source(array) if is_public else numpy_source(array, seed)

        lines = [f"rng = np.random.default_rng({seed})", "WEIGHTS = {"]
        for at, (name, array) in enumerate(self.weights.items()):
            text = source(f"weight_{at}", array, f"weight_{at}" not in self.private_weights)
            lines.append(f"    {self.speller.name(name)!r}: {text},")
        lines += ["}", "FEEDS = ["]
        for call, feed in enumerate(self.problem.feeds):
            lines.append("    {")
            for at, (name, value) in enumerate(feed.items()):
                if isinstance(value, list):
                    parts = [source(f"input_{call}_{at}_{part}", x, False) for part, x in enumerate(value)]
                    text = f"[{', '.join(parts)}]"
                else:
                    text = source(f"input_{call}_{at}_0", value, self._is_a_shape(name, value))
                lines.append(f"        {self.speller.name(name)!r}: {text},")
            lines.append("    },")
        return "\n".join([*lines, "]"])

    def draft(self, seed: int, real: Arrays) -> Draft:
        values = self._values(seed, real)
        stored = {key: x.astype(str) if x.dtype == object else x for key, x in real.items()}  # no pickles
        script = partial(self._script, values, stored)
        return Draft(partial(self._problem, values, stored), script, partial(_save, stored) if real else None)

    def _problem(self, values: str, stored: Arrays) -> OnnxProblem:
        names: dict[str, Any] = {**NAMES, "stored": stored}
        exec(values.replace(LOAD, "stored"), names)
        problem, rename = self.problem, self.speller.name
        feeds = [{name: feed[rename(name)] for name in problem.feeds[0]} for feed in names["FEEDS"]]
        model, reference = (
            replace(
                net,
                protos=[eval(source, names) for source in sources],
                weights={name: names["WEIGHTS"][rename(keys.get(name, name))] for name in net.weights},
            )
            for net, sources, keys in zip(
                (self.model, self.reference), self.node_sources, ({}, self.theirs), strict=True
            )
        )
        their_feeds = [{self.pairs[name]: value for name, value in feed.items()} for feed in feeds]
        return OnnxProblem(model, feeds, problem.names, reference, their_feeds, problem.counterparts)

    def _script(self, values: str, stored: Arrays, trial: Verdict, check: Check) -> str:
        model, reference, rename = self.model, self.reference, self.speller.name
        loads = {name: f"{LOAD}[{name!r}].tolist()" for name in self.globals if name in stored}
        imports, helpers = written(self.definitions, loads)
        build = self.recipe.as_a_function("build(model)", {"calls": "FEEDS", "args": "()", "kwargs": "{}"})
        graphs = {"faulty": self.speller.graph(model, {name: name for name in model.weights})}
        ours = same = {rename(name): rename(name) for name in model.inputs}
        if not self.own_reference:
            graphs["reference"] = self.speller.graph(reference, self.theirs)
            ours = {rename(x): rename(name) for name, x in self.pairs.items() if x in reference.inputs}
        places = [reference.outputs.index(name) for name in self.problem.counterparts]
        return render_script(
            "onnx.jinja",
            trial,
            check.tolerances,
            self.backend,
            self.nodes,
            imports=[*imports, *IMPORTS],
            private=self.words,
            values=values,
            graphs=graphs,
            reference_inputs=None if ours == same else ours,
            counterparts=None if places == list(range(len(reference.outputs))) else places,
            opsets=dict(model.opsets),
            ir_version=max(model.ir_version, 4),
            build="\n\n\n".join([*helpers, build]),
            values_file=VALUES_FILE if stored else None,
        )


def _arrays(feed: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """By the place of each input and, in a sequence, of each part."""
    return {
        f"{at}_{part}": array
        for at, value in enumerate(feed.values())
        for part, array in enumerate(value if isinstance(value, list) else [value])
    }


def _equal(a: np.ndarray | None, b: np.ndarray) -> bool:
    return a is not None and a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _save(stored: dict[str, Any], folder: Path) -> str:
    np.savez(folder / VALUES_FILE, **stored)
    return VALUES_FILE
