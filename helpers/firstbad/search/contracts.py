"""What the search needs of a backend and of a model. It knows no backend by name."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.outcomes import Verdict
from firstbad.judge.tolerances import Check
from firstbad.search.recipe import Form, Recipe


@dataclass(frozen=True)
class Suspects:
    """What a backend is told when it is asked for workarounds."""

    stage: str | None
    modules: tuple[str, ...]  # the guilty ones that can be addressed by name
    has_children: bool  # does the model call any module?
    lowered: tuple[str, ...]  # the primitive operations in them
    values: tuple[str, ...]  # the tensors that they make
    mended_by: Callable[["Backend"], bool]  # tries a variant on the small repros alone


@dataclass(frozen=True)
class Traits:
    """How a build may rightly differ from the model."""

    traces_as: tuple[str, ...] = ()  # what torch.compiler tells a model: "compiling", "exporting"
    flattens: bool = False  # it may return a plain list of tensors for a nested output
    drops_constants: bool = False  # its format has no place for an output that is no tensor
    stateless: bool = False  # its format has no place for writes to buffers and inputs
    hides_state: bool = False  # it keeps the model's buffers where they cannot be read
    sets_dtype: bool = False  # it casts the model itself, and is judged against the original
    can_train: bool = False


Stage = tuple[str, "Backend | None"]  # its name, and the variant that stops after it. The last has none
Remedy = tuple[str, "Backend"]  # a sentence for the user, and the variant that it describes


@dataclass(frozen=True)
class Backend:
    name: ClassVar[str]
    title: ClassVar[str]  # how a sentence refers to it
    traits: ClassVar[Traits] = Traits()

    pasted: Recipe | None = field(default=None, kw_only=True)  # a workaround's very text, to build with

    def recipe(self, form: Form) -> Recipe:
        """If it cannot run here, it raises an exception whose `build_ending` is "not run"."""
        raise NotImplementedError

    def build(self, model: Any, **inputs: Any) -> Any:
        form = Form(inputs.get("dynamic_shapes") is not None, bool(inputs.get("kwargs")))
        if self.pasted:  # the user has their own function, and not the module that wraps it here
            model = getattr(getattr(model, "forward", None), "written_as", model)
        return (self.pasted or self.recipe(form)).run(model, **{"kwargs": {}, **inputs})

    @property
    def compiles_each_shape(self) -> bool:
        """Then the inputs do not get the marks that make a dimension dynamic."""
        return getattr(self, "options", {}).get("dynamic") is False

    def needs(self) -> Sequence[str]:
        """The packages to import."""
        return ["torch"]

    def check(self) -> None:
        """Raise SetupError for settings that it cannot take, which must not pass for a crash."""

    def warm_up(self) -> None:
        """Pay once for the imports and set-up that every trial would otherwise pay for."""

    def yardstick(self, expected: Expected) -> Expected:
        """How its results are judged, if it may round more coarsely than eager does."""
        return expected

    def remarks(self, compiled: Any) -> list[str]:
        """What the user should know of a build."""
        return []

    def without_the_engine(self) -> "Backend | None":
        """As much of it as can be judged where its last stage cannot run."""
        return None

    def stages(self) -> Sequence[Stage]:
        """The first to show the bug is the one at which it enters."""
        return ()

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        """Variants that might avoid the bug, smallest change first."""
        yield from ()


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
    gradients: tuple[str, ...] = ()  # the leaves for those of the weights and inputs that it reads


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
    script: Callable[[Verdict, Check], str]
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
        """Work out now what these nodes read, so that each trial need not."""

    def cut(self, nodes: Sequence[Node], outputs: Sequence[str], given: Given | None = None) -> Problem:
        """Those nodes as a model of their own. Its inputs are the reference's values, or `given` ones."""

    def tapped(self, groups: Sequence[Sequence[Node]], taps: Sequence[Sequence[str]]) -> Problem:
        """The groups as one model, which returns each group's taps as they are when that group ends."""

    def drafts(self, nodes: Sequence[Node], outputs: Sequence[str], backend: Backend) -> Iterator[Draft]:
        """Repros of those nodes, those that keep the user's values private first."""


class Model(Problem, Protocol):
    """The user's whole model."""

    @property
    def form(self) -> Form: ...

    def check_reference(self) -> None:
        """Raise SetupError if the reference fails, or is seen to be random."""

    def check_repeats(self) -> None:
        """Run the reference again, and raise SetupError if it differs."""

    def notes(self) -> list[str]:
        """What the user should know of how the model is judged."""

    def weight_count(self) -> int: ...

    def graph(self, call: int, backend: Backend) -> Graph:
        """Its operations, true of that call at least."""


class HasModules(Model, Protocol):
    """A model whose modules can be run, as a file's cannot."""

    def watch_modules(self, backend: Backend) -> Mapping[str, Verdict]:
        """Build the model itself, and judge each module on the inputs that the backend gave it."""

    def has_module(self, name: str) -> bool:
        """Can a workaround reach a module by this name?"""

    def called_by(self, module: str) -> Sequence[str]:
        """The modules that this one calls."""

    def part(self, module: str) -> Problem:
        """One module as a model of its own, with the inputs that it gets in the whole."""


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
