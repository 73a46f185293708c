"""What the search needs of a model. torch models and ONNX files both offer it."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from firstbad.locate.backend import Backend
from firstbad.locate.expected import Expected, Leaves
from firstbad.locate.tolerances import Check
from firstbad.locate.trial import Trial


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
