"""What the search needs of a backend and of a model. It knows no backend by name."""

import json
import keyword
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from firstbad.engines import standing_alone
from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.outcomes import Trial
from firstbad.judge.tolerances import Check

# The contract of a backend. A backend is a recipe: a few lines of Python that turn `model` into `compiled`.
# The same lines are run in each trial, written into repro.py, and shown as a workaround, so what the user
# pastes is what was proven.


@dataclass(frozen=True)
class Suspects:
    """What a backend is told when it is asked for workarounds."""

    stage: str | None
    modules: tuple[str, ...]  # the guilty ones that can be addressed by name
    has_children: bool  # does the model call any module?
    lowered: tuple[str, ...]  # the primitive operations in them
    values: tuple[str, ...]  # the tensors that they make
    mended_by: Callable[["Backend"], bool]  # tries a variant on the small repros alone


class Backend:
    name: ClassVar[str]
    title: ClassVar[str]  # how a sentence refers to it
    packages: ClassVar[tuple[str, ...]] = ("torch",)
    method: ClassVar[str] = "compiled"  # the file in firstbad.diagnosis that investigates it
    last_stage: ClassVar[str | None] = None
    flattens: ClassVar[bool] = False  # it may return a plain list of tensors for a nested output
    drops_constants: ClassVar[bool] = False  # its format has no place for an output that is no tensor
    stateless: ClassVar[bool] = False  # its format has no place for writes to buffers and inputs
    hides_state: ClassVar[bool] = False  # it keeps the model's buffers where they cannot be read
    traces_as: ClassVar[tuple[str, ...]] = ()  # what torch.compiler tells a model: "compiling", "exporting"
    sets_dtype: ClassVar[bool] = False  # it casts the model itself, and is judged against the original

    @property
    def compiles_each_shape(self) -> bool:
        """Then the inputs do not get the marks that make a dimension dynamic."""
        return False

    def recipe(self, dynamic: bool) -> str:
        """Code that sets `compiled` from `model`, `args`, `kwargs` and, if `dynamic`, `dynamic_shapes`.

        It may also read `calls`: each (args, kwargs) that will follow or, for an .onnx file, each feed.
        If it cannot run here, it raises an exception named NotRun, and the outcome is `skipped`.
        """
        raise NotImplementedError

    def script(self, dynamic: bool) -> str:
        """The recipe for repro.py, which cannot import firstbad."""
        return standing_alone(self.recipe(dynamic))

    def build(self, model: Any, **given: Any) -> Any:
        names = {"model": model, "args": (), "kwargs": {}, "dynamic_shapes": None, **given}
        exec(self.recipe(names["dynamic_shapes"] is not None), names)
        return names["compiled"]

    def needs(self) -> Sequence[str]:
        """The packages to import."""
        return self.packages

    def check(self) -> None:
        """Raise SetupError for settings that it cannot take, which must not pass for a crash."""

    def remarks(self, compiled: Any) -> list[str]:
        """What the user should know of a build."""
        return []

    def without_the_engine(self) -> "Backend | None":
        """As much of it as can be judged where its last stage cannot run."""
        return None

    def in_dtype(self, dtype: str | None) -> "Backend":
        """Itself, for a model in that dtype."""
        return self

    def yardstick(self, expected: Expected) -> Expected:
        """How its results are judged, if it may round more coarsely than eager does."""
        return expected

    def warm_up(self) -> None:
        """Pay once for the imports and set-up that every forked trial would otherwise pay for."""

    def stages(self) -> Sequence[tuple[str, "Backend"]]:
        """Variants that stop after each stage but the last. The first to show the bug names its stage."""
        return ()

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, "Backend"]]:
        """Variants that might avoid the bug, smallest change first, each with a sentence."""
        yield from ()


def module_source(name: str) -> str:
    """The expression for a module of `model`."""
    parts = name.split(".") if name else []
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return ".".join(["model", *parts])
    return f"model.get_submodule({json.dumps(name, ensure_ascii=False)})"


# What the search needs of a model. torch models and ONNX files both offer it.


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Values go by name."""

    index: int
    op: str
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    scope: tuple[str, ...] = ()  # the modules that were running, outermost first
    source: str | None = None  # file:line
    code: str = ""
    form: Hashable = None  # equal for the same operation on the same shapes
    is_view: bool = False
    lowered: tuple[str, ...] = ()  # the primitive operations behind it


class Problem(Protocol):
    """A model with its inputs, for one call or several."""

    remarks: list[str]  # the backend's, on the last build

    def expected(self) -> list[Expected]:
        """What each call should give."""

    def run(self, backend: Backend) -> Iterator[Leaves]:
        """Build once, then make each call."""


@dataclass(frozen=True)
class Draft:
    """A repro that has yet to be tried."""

    problem: Callable[[], Problem]  # exactly what the script builds
    script: Callable[[Trial, Check], str]
    save_values: Callable[[Path], str] | None = None  # writes the user's real values, and names the file


@dataclass(frozen=True)
class Given:
    """The values that a backend computed in one call."""

    values: Leaves
    call: int


class Graph(Protocol):
    nodes: list[Node]
    outputs: set[str]

    def can_judge(self, value: str) -> bool:
        """Does the reference have this value too?"""

    def prepare(self, nodes: Sequence[Node]) -> None:
        """Work out now what these nodes read, so that each forked trial need not."""

    def cut(self, nodes: Sequence[Node], outputs: Sequence[str], given: Given | None = None) -> Problem:
        """Those nodes as a model of their own. Its inputs are the reference's values, or `given` ones."""

    def tapped(self, groups: Sequence[Sequence[Node]], taps: Sequence[Sequence[str]]) -> Problem:
        """The groups as one model, which returns each group's taps as they are when that group ends."""

    def drafts(self, nodes: Sequence[Node], outputs: Sequence[str], backend: Backend) -> Iterator[Draft]:
        """Repros of those nodes, those that keep the user's values private first."""


class Model(Problem, Protocol):
    """The user's whole model."""

    @property
    def is_dynamic(self) -> bool: ...

    def check_reference(self) -> None:
        """Raise SetupError if the reference fails, or is seen to be random."""

    def check_repeats(self) -> None:
        """Run the reference again, and raise SetupError if it differs."""

    def notes(self) -> list[str]:
        """What the user should know of how the model is judged."""

    def graph(self, call: int, backend: Backend) -> Graph:
        """Its operations, true of that call at least."""

    def watch_modules(self, backend: Backend) -> Mapping[str, Trial]:
        """Build the model itself, and judge each module on the inputs that the backend gave it."""

    def has_module(self, name: str) -> bool:
        """Can a workaround reach a module by this name?"""

    def called_by(self, module: str) -> Sequence[str]:
        """The modules that this one calls."""

    def part(self, module: str) -> Callable[[], Problem]:
        """Makes one module into a model of its own, with the inputs that it gets in the whole."""


@dataclass
class Wiring:
    """Who reads each value of a graph."""

    graph: Graph
    readers: dict[str, list[Node]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for node in self.graph.nodes:
            for value in node.reads:
                self.readers.setdefault(value, []).append(node)

    def outputs_of(self, nodes: Sequence[Node]) -> list[str]:
        """What the rest of the graph needs of these nodes."""
        inside = set(nodes)
        return [
            value
            for node in nodes
            for value in node.makes
            if value in self.graph.outputs or any(each not in inside for each in self.readers.get(value, ()))
        ]


def inputs_of(nodes: Sequence[Node]) -> list[str]:
    made = {value for node in nodes for value in node.makes}
    return list(dict.fromkeys(value for node in nodes for value in node.reads if value not in made))


def module_of(nodes: Sequence[Node]) -> str | None:
    """The innermost module that ran all of them."""
    shared = None
    for names in zip(*(node.scope for node in nodes), strict=False):
        if len(set(names)) > 1:
            break
        shared = names[0]
    return shared


def needed(nodes: Sequence[Node], values: Collection[str], always: Callable[[Node], Any]) -> list[Node]:
    """The nodes that those values depend on."""
    wanted, kept = set(values), []
    for node in reversed(nodes):
        if always(node) or wanted.intersection(node.makes):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]
