"""Run torch code as the reference: in eager, with its float64 shadow."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from firstbad.locate.compare import compare
from firstbad.locate.expected import Expected, Later, Leaves
from firstbad.torch_graphs.close_calls import Nudge
from firstbad.torch_graphs.shadow import Shadow
from firstbad.torch_graphs.state import frozen

NUDGES = [Nudge(seed, sign) for seed in range(3) for sign in (1, -1)]


def expect(run: Callable[[Shadow], Iterable[Leaves]], tf32_truncates: bool | None = None) -> list[Expected]:
    """`run(shadow)` yields the leaves of each call, which it makes inside `with shadow:`."""

    def rerun(nudge: Nudge | None) -> list[Leaves]:
        return [
            {name: frozen(leaf) for name, leaf in call.items()} for call in run(Shadow(nudge, tf32_truncates))
        ]

    @cache
    def nudged() -> list[list[Leaves]]:
        runs: list[list[Leaves]] = []
        # The other way may lead out of range, and then it is not one that a backend took unnoticed.
        for nudge in [None, *NUDGES] if shadow.made_decisions else ():
            with contextlib.suppress(Exception):
                runs.append(rerun(nudge))
            # A backend may have changed the model since. Then these runs would excuse its very fault.
            if nudge is None and not (runs and all(map(_repeats, runs[0], expected))):
                return []
        return runs

    def other_ways(call: int) -> Callable[[], Iterator[Leaves]]:
        return lambda: (calls[call] for calls in nudged())

    emulated = cache(lambda truncate: expect(run, truncate))

    def under_tf32(call: int) -> Callable[[bool], Expected]:
        return lambda truncate: emulated(truncate)[call]

    shadow = Shadow(None, tf32_truncates)
    expected = [
        Expected(
            {name: frozen(leaf) for name, leaf in found.items()},
            {name: frozen(shadow.of(leaf)) for name, leaf in found.items()},
            other_ways(call),
            under_tf32(call),
        )
        for call, found in enumerate(run(shadow))
    ]
    return expected


def expect_of_a_piece(run: Callable[[Shadow], Iterable[Leaves]]) -> list[Expected]:
    """Most pieces agree with eager so closely that their shadow, which costs twice as much, is never run."""
    eager = [{name: frozen(leaf) for name, leaf in call.items()} for call in run(Shadow(widens=False))]
    shadowed = cache(lambda: expect(run))

    def of_call(call: int) -> Expected:
        @cache
        def full() -> Expected:
            found = shadowed()[call]
            return found if _repeats(eager[call], found) else Expected(eager[call], eager[call])

        def under_tf32(truncate: bool) -> Expected | None:
            return emulate(truncate) if (emulate := full().under_tf32) else None

        return Expected(eager[call], Later(lambda: full().exact), lambda: full().other_ways(), under_tf32)

    return list(map(of_call, range(len(eager))))


def _repeats(again: Leaves, expected: Expected) -> bool:
    return not compare(again, expected.eager, expected.exact).wrong
