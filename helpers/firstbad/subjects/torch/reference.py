"""Run torch code as the reference: in eager, with its float64 shadow."""

import contextlib
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from firstbad.errors import SetupError
from firstbad.judge.expected import CloseCalls, Expected, Later, Leaves, Once, Tf32
from firstbad.judge.leaves import (
    as_array,
)
from firstbad.judge.parts import Spread
from firstbad.subjects.torch.perturbations import REACHES, Nudge, Shake
from firstbad.subjects.torch.shadow import Shadow, has_shadow
from firstbad.subjects.torch.state import (
    frozen,
)

NUDGES = [Nudge(seed, sign) for seed in range(len(REACHES)) for sign in (1, -1)]
Run = Callable[[Shadow], Iterable[Leaves]]  # yields the leaves of each call, which it makes inside the shadow


def expect(run: Run, tf32: Tf32 | None = None) -> list[Expected]:
    @Once
    def is_unchanged() -> bool:
        """A backend may have changed the model since. Then any later run would excuse its very fault."""
        try:
            again = list(map(_frozen, run(Shadow(None, tf32, widens=bool(tf32)))))
        except Exception:
            return False
        return all(map(_repeats, again, expected))

    @Once
    def nudged() -> list[list[Leaves]]:
        runs: list[list[Leaves]] = []
        # The other way may lead out of range, and then it is not one that a backend took unnoticed.
        for nudge in NUDGES if made_decisions and is_unchanged() else ():
            with contextlib.suppress(Exception):
                runs.append(list(map(_frozen, run(Shadow(nudge, tf32)))))
        return runs

    emulated = Once(lambda tf32: expect(run, tf32))

    @Once
    def spread(dtype: str) -> Spread:
        return Spread(lambda seed, sign: _strayed(run, tf32, Shake(seed, sign, dtype), expected))

    def of_call(call: int, found: Leaves) -> Expected:
        judges = {name: judge for name, leaf in found.items() if (judge := shadow.selections.judge_of(leaf))}
        return Expected(
            _frozen(found),
            {name: frozen(shadow.of(leaf)) for name, leaf in found.items()},
            lambda: CloseCalls([calls[call] for calls in nudged()], ranks, judges),
            lambda name, dtype: spread(dtype).estimates((call, name)),
            lambda tf32: emulated(tf32)[call] if is_unchanged() else None,
        )

    shadow = Shadow(None, tf32)
    expected = [of_call(call, found) for call, found in enumerate(run(shadow))]
    made_decisions, ranks = shadow.made_decisions, shadow.ranks
    return expected


def expect_of_a_piece(run: Run) -> list[Expected]:
    """Most pieces agree with eager so closely that their shadow, which costs twice as much, is never run."""
    eager = list(map(_frozen, run(Shadow(widens=False))))
    shadowed = Once(lambda: expect(run))

    def of_call(call: int) -> Expected:
        @Once
        def full() -> Expected:
            found = shadowed()[call]
            return found if _repeats(eager[call], found) else Expected(eager[call], eager[call])

        return Expected(
            eager[call],
            Later(lambda: full().exact),
            lambda: full().close_calls(),
            lambda name, dtype: full().spread(name, dtype),
            lambda tf32: full().under_tf32(tf32),
        )

    return list(map(of_call, range(len(eager))))


def _strayed(
    run: Run, tf32: Tf32 | None, shake: Shake, expected: list[Expected]
) -> dict[Hashable, np.ndarray]:
    """How far each element of each call's leaves moves in one shaken run."""
    shadow = Shadow(None, tf32, shake=shake)
    distances: dict[Hashable, np.ndarray] = {}
    try:
        for call, found in enumerate(run(shadow)):
            for name, leaf in found.items():
                exact = expected[call].exact.get(name, ())
                if has_shadow(leaf) and np.shape(exact) == leaf.shape:
                    # The nearer of the two, so that a backend which changed the model cannot excuse that.
                    shaken = as_array(shadow.of(leaf))
                    with np.errstate(invalid="ignore"):
                        distance = np.minimum(abs(shaken - as_array(leaf)), abs(shaken - as_array(exact)))
                    distances[call, name] = np.nan_to_num(distance, posinf=0)
    except SetupError:
        raise
    except Exception:
        return {}  # the backend has left the model unable to run in eager
    return distances


def _frozen(leaves: Leaves) -> Leaves:
    return {name: frozen(leaf) for name, leaf in leaves.items()}


def _repeats(again: Leaves, expected: Expected) -> bool:
    """No tie or TF32 excuses a difference here, and a small part counts as it does in the verdict."""
    return again.keys() == expected.eager.keys() and not any(
        expected.by_rounding(name, leaf).wrong for name, leaf in again.items()
    )
