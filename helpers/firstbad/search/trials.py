"""Every build of a diagnosis happens here: in a worker, with a time limit, counted, and never twice."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from firstbad.judge.outcomes import Failure, Verdict
from firstbad.search.contracts import Backend, Graph, Node, Problem, Wiring
from firstbad.workers import Died, Pool

NEARLY_ALL = 0.9  # a build of this share of the operations counts as a full one


@dataclass(frozen=True)
class Piece:
    """Some operations of a graph, yet to be cut out."""

    graph: Graph
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    """One build to judge. It is data, so that any worker can run it."""

    subject: Problem | Piece
    backend: Backend

    def run(self) -> Verdict:
        try:
            problem = self.subject
            if isinstance(problem, Piece):
                problem = problem.graph.cut(problem.nodes, problem.outputs)
            expected = list(map(self.backend.yardstick, problem.expected()))
        except Exception as error:  # a part that cannot stand alone says nothing about the backend
            return Verdict("other", failure=Failure.of(error))
        return replace(Verdict.of(expected, problem.run(self.backend)), remarks=tuple(problem.remarks))


@dataclass
class Runner:
    backend: Backend
    pool: Pool
    limit: float  # seconds for a full build
    limit_of_a_part: float
    builds: int = 0
    full_builds: int = 0
    _known: dict[tuple[Piece, str], Verdict] = field(default_factory=dict)

    def attempt[T](self, work: Callable[[], T], full: bool = True) -> T | Died:
        """For a build that gives more than a verdict. `work` is sent, so it must not hold this runner."""
        return self._run([work], full)[0]

    def trial(self, subject: Problem | Piece, backend: Backend | None = None, full: bool = False) -> Verdict:
        if isinstance(subject, Piece):
            return self.trials([subject], backend, full)[0]
        return self.verdict_of(Trial(subject, backend or self.backend).run, full)

    def verdict_of(self, work: Callable[[], Verdict], full: bool = True) -> Verdict:
        return _as_a_verdict(self.attempt(work, full))

    def trials(
        self, pieces: Sequence[Piece], backend: Backend | None = None, full: bool = False
    ) -> list[Verdict]:
        backend = backend or self.backend
        keys = [(piece, repr(backend)) for piece in pieces]
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            results = self._run([Trial(piece, backend).run for piece, _ in new], full)
            self._known.update(zip(new, map(_as_a_verdict, results), strict=True))
        return [self._known[key] for key in keys]

    def earlier(self, piece: Piece) -> Verdict | None:
        return self._known.get((piece, repr(self.backend)))

    def _run(self, works: Sequence[Callable[[], Any]], full: bool) -> list[Any]:
        self.builds += len(works)
        self.full_builds += len(works) if full else 0
        return self.pool.run(works, self.limit if full else self.limit_of_a_part)


def _as_a_verdict(result: Verdict | Died) -> Verdict:
    return Verdict.of_death(result) if isinstance(result, Died) else result


class Pieces:
    """Trials on parts of one graph."""

    def __init__(self, runner: Runner, graph: Graph) -> None:
        self.runner, self.graph, self.wiring = runner, graph, Wiring(graph)

    def is_full(self, nodes: Sequence[Node]) -> bool:
        return len(nodes) >= NEARLY_ALL * len(self.graph.nodes)

    def of(self, nodes: Sequence[Node]) -> Piece:
        return Piece(self.graph, tuple(nodes), tuple(self.wiring.outputs_of(nodes)))

    def trial(self, nodes: Sequence[Node]) -> Verdict:
        return self.runner.trial(self.of(nodes), full=self.is_full(nodes))

    def first(
        self, candidates: Iterable[Sequence[Node]], accept: Callable[[Verdict], Any]
    ) -> list[Node] | None:
        """The first candidate whose trial is accepted. Small ones are tried several at a time."""
        pending = iter(candidates)
        while batch := list(islice(pending, self.runner.pool.size)):
            is_settled = (known := self.runner.earlier(self.of(batch[0]))) and accept(known)
            if not (is_settled or any(map(self.is_full, batch))):
                self.runner.trials(list(map(self.of, batch)))
            for nodes in batch:
                if accept(self.trial(nodes)):
                    return list(nodes)
        return None
