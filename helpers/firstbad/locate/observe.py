"""Build once with taps, then replay: the error that each group makes, apart from the error it inherits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstbad.locate.backend import Backend
from firstbad.locate.expected import CloseCalls, Leaves
from firstbad.locate.graph import Given, Node, Problem, inputs_of
from firstbad.locate.isolate import Died
from firstbad.locate.lab import Bench


@dataclass(frozen=True)
class Reading:
    """Both in multiples of what rounding explains. None where it could not be measured."""

    made: float | None = None
    inherited: float | None = None


def observe(bench: Bench, groups: Sequence[Sequence[Node]]) -> list[Reading]:
    """One reading for each group. The taps can hide a bug, so a quiet reading clears nobody."""
    nodes = [node for group in groups for node in group]
    taps = [bench.wiring.outputs_of(group) for group in groups]

    def work() -> list[Reading]:
        try:
            tapped = bench.graph.tapped(groups, taps)
            call, actual, drift = _worst_call(tapped, bench.lab.backend)
        except Exception:
            return []
        return [
            Reading(
                _replay(bench, group, values, actual, call),
                max((drift.get(value, 0.0) for value in inputs_of(group)), default=0.0),
            )
            for group, values in zip(groups, taps, strict=True)
        ]

    (readings,) = bench.lab.attempt([work], full=bench.is_full(nodes))
    return [Reading()] * len(groups) if isinstance(readings, Died) or not readings else readings


def _worst_call(tapped: Problem, backend: Backend) -> tuple[int, Leaves, dict[str, float]]:
    """The first call that goes wrong, or else the first: its number, its values, and how far each is off."""
    each = list(map(backend.yardstick, tapped.expected()))
    if len(each) == 1:  # near ties cost several runs to rule out, and only matter for choosing the call
        each = [replace(each[0], close_calls=CloseCalls)]
    calls = []
    for call, (expected, actual) in enumerate(zip(each, tapped.run(backend), strict=True)):
        names = [name for name in expected.eager if name in actual]
        drift = {name: expected.compare_one(name, actual[name]).excess for name in names}
        calls.append((call, actual, drift))
        if max(drift.values(), default=0) > 1:
            return calls[-1]
    return calls[0]


def _replay(bench: Bench, group: Sequence[Node], taps: list[str], actual: Leaves, call: int) -> float | None:
    try:
        expected = bench.lab.backend.yardstick(
            bench.graph.cut(group, taps, Given(actual, call)).expected()[0]
        )
        return max((expected.compare_one(name, actual[name]).excess for name in taps), default=None)
    except Exception:
        return None  # the reference cannot take what the backend handed on, such as a wrong shape
