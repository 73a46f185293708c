"""Every build of a diagnosis happens here: isolated, counted, and never twice."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from firstbad.judge.compare import worst
from firstbad.judge.expected import Leaves
from firstbad.judge.outcomes import DIED, NOT_RUN, Failure, Trial
from firstbad.search.contracts import Backend, Graph, Node, Problem, Wiring
from firstbad.workers import Died, side_by_side

NEARLY_ALL = 0.9  # a build of this share of the operations counts as a full one
MOST_AT_ONCE = 4


def judge(problem: Problem, backend: Backend) -> Trial:
    """Build and run in this process."""
    try:
        expected = list(map(backend.yardstick, problem.expected()))
    except Exception as error:
        return Trial("other", failure=Failure.of(error))
    results: list[Leaves] = []
    failure = None
    try:
        results.extend(problem.run(backend))  # keeps the calls before a failure
    except Exception as error:
        failure = Failure.of(error)
    comparisons = [wanted.compare(actual) for wanted, actual in zip(expected, results, strict=False)]
    for call, comparison in enumerate(comparisons):
        if comparison.wrong:
            return Trial("wrong", comparison, call=call, ran_through=not failure)
    if failure:
        return Trial("skipped" if failure.kind == NOT_RUN else "crash", failure=failure, call=len(results))
    return Trial("clean", worst(comparisons))


def death(died: Died) -> Trial:
    return Trial("crash", failure=Failure(DIED, f"the process was killed ({died.cause})"))


@dataclass
class Lab:
    backend: Backend
    say: Callable[[str], None]
    builds: int = 0
    full_builds: int = 0
    settings: ExitStack = field(default_factory=ExitStack)  # hold for every build from now on

    def attempt[T](self, works: Sequence[Callable[[], T]], full: bool = False) -> list[T | Died]:
        self.builds += len(works)
        self.full_builds += len(works) if full else 0
        if self.builds > len(works):
            return side_by_side(works)
        # The first build shares the compiler's set-up with the warm-up, through the caches on disk.
        return side_by_side(works, here=self.backend.warm_up)

    def meanwhile(self, *searches: Callable[[], Any]) -> list[Any]:
        """Run searches that make builds of their own, side by side. One may give a Died."""

        def counted(search: Callable[[], Any]) -> tuple[Any, int, int]:
            self.builds, self.full_builds = before
            return search(), self.builds - before[0], self.full_builds - before[1]

        before = self.builds, self.full_builds
        results = side_by_side([partial(counted, search) for search in searches])
        found, builds, full = zip(*((x, 0, 0) if isinstance(x, Died) else x for x in results), strict=True)
        self.builds, self.full_builds = before[0] + sum(builds), before[1] + sum(full)
        return list(found)

    def trial(self, make: Callable[[], Problem], backend: Backend | None = None, full: bool = False) -> Trial:
        return self.trials([make], backend, full)[0]

    def trials(
        self, makers: Sequence[Callable[[], Problem]], backend: Backend | None = None, full: bool = False
    ) -> list[Trial]:
        def work(make: Callable[[], Problem]) -> Trial:
            try:
                problem = make()
            except Exception as error:  # a part that cannot stand alone says nothing about the backend
                return Trial("other", failure=Failure.of(error))
            return judge(problem, backend or self.backend)

        results = self.attempt([partial(work, make) for make in makers], full)
        return [death(each) if isinstance(each, Died) else each for each in results]


class Bench:
    """Trials on parts of one graph."""

    def __init__(self, lab: Lab, graph: Graph) -> None:
        self.lab, self.graph, self.wiring = lab, graph, Wiring(graph)
        self._known: dict[tuple[Node, ...], Trial] = {}
        self._at_once = min(os.cpu_count() or 1, MOST_AT_ONCE)

    def is_full(self, nodes: Sequence[Node]) -> bool:
        return len(nodes) >= NEARLY_ALL * len(self.graph.nodes)

    def maker(self, nodes: Sequence[Node]) -> Callable[[], Problem]:
        return partial(self.graph.cut, nodes, self.wiring.outputs_of(nodes))

    def trial(self, nodes: Sequence[Node]) -> Trial:
        self._run([tuple(nodes)])
        return self._known[tuple(nodes)]

    def first(
        self, candidates: Iterable[Sequence[Node]], accept: Callable[[Trial], Any]
    ) -> list[Node] | None:
        """The first candidate whose trial is accepted. Small ones are tried several at a time."""
        pending = map(tuple, candidates)
        while batch := list(islice(pending, self._at_once)):
            known = self._known.get(batch[0])
            if not (known and accept(known)) and not any(map(self.is_full, batch)):
                self._run(batch)
            for nodes in batch:
                if accept(self.trial(nodes)):
                    return list(nodes)
        return None

    def _run(self, batch: list[tuple[Node, ...]]) -> None:
        if new := [nodes for nodes in dict.fromkeys(batch) if nodes not in self._known]:
            trials = self.lab.trials([self.maker(nodes) for nodes in new], full=self.is_full(new[0]))
            self._known.update(zip(new, trials, strict=True))
