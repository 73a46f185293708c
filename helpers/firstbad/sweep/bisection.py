"""Which releases to try, and what the tried ones say of the rest. It runs nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from firstbad.records import Outcome

TELLS = ("wrong", "crash", "clean")
PYPI = "PyPI"  # as torch_build.py names it
SPOT_CHECKS = 3  # between two ends that agree, since a bug may have come and gone
MOST_DETOURS = 8  # tries among releases that cannot tell, before a range is left open


@dataclass(frozen=True)
class Change:
    version: str  # the first release of a stretch
    outcome: Outcome
    open_from: str | None = None  # set if the stretch may begin as early as this
    confirmed: bool = True  # False if the torch on its two sides could not be had from one source


@dataclass
class Bisection:
    releases: Sequence[str]
    tried: dict[int, Outcome] = field(default_factory=dict)
    sources: dict[int, str] = field(default_factory=dict)  # whose build of torch each one was tried with
    tried_again: set[int] = field(default_factory=set)  # with PyPI's torch

    def note(self, at: int, outcome: Outcome, source: str = "") -> None:
        """A second result for a release takes the place of the first."""
        if at in self.tried:
            self.tried_again.add(at)
        self.tried[at], self.sources[at] = outcome, source

    def to_confirm(self) -> list[int]:
        """Releases to try again with PyPI's torch, since another build alone can change an outcome."""
        sides = {
            at
            for low, high in pairwise(self._telling())
            if self.tried[low] != self.tried[high] and not self._share_a_source(low, high)
            for at in (low, high)
        }
        return sorted(at for at in sides - self.tried_again if self.sources[at] != PYPI)

    def _share_a_source(self, *indices: int) -> bool:
        return len({self.sources.get(at) or None for at in indices} - {None}) <= 1

    def next_round(self) -> list[int]:
        """Releases that can be tried side by side. Empty at the end."""
        last = len(self.releases) - 1
        if ends := sorted({0, last} - self.tried.keys()):
            return ends
        gaps = [(low, high) for low, high in pairwise(sorted(self.tried)) if high - low > 1]
        if wanted := [(low + high) // 2 for low, high in gaps if self._may_hide_a_change(low, high)]:
            return wanted
        if len({self.tried[at] for at in self._telling()}) <= 1 and len(self.tried) < 2 + SPOT_CHECKS:
            widest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[: 2 + SPOT_CHECKS - len(self.tried)]
            return sorted((low + high) // 2 for low, high in widest)
        return []

    def _telling(self) -> list[int]:
        return sorted(at for at, outcome in self.tried.items() if outcome in TELLS)

    def _around(self, low: int, high: int) -> tuple[int | None, int | None]:
        """The nearest releases that can tell, at or outside these two."""
        telling = self._telling()
        return max((x for x in telling if x <= low), default=None), min(
            (x for x in telling if x >= high), default=None
        )

    def _may_hide_a_change(self, low: int, high: int) -> bool:
        before, after = self._around(low, high)
        if before is not None and after is not None and self.tried[before] == self.tried[after]:
            return False
        if low == before or high == after:
            return True
        first, last = before or 0, len(self.releases) if after is None else after
        is_at_an_end = (before is None) != (after is None)
        return not is_at_an_end and sum(first < at < last for at in self.tried) < MOST_DETOURS

    def outcome_at(self, at: int) -> Outcome | None:
        """What was seen there or, between two releases that agree, what is inferred."""
        before, after = self._around(at, at)
        if at in self.tried or before is None or after is None:
            return self.tried.get(at)
        return self.tried[before] if self.tried[before] == self.tried[after] else None

    def changes(self) -> list[Change]:
        found = [Change(self.releases[0], self.tried[0])]
        previous = 0
        for at in self._telling():
            if self.tried[at] != found[-1].outcome:
                open_from = self.releases[previous + 1] if at - previous > 1 else None
                confirmed = self._share_a_source(previous, at)
                found.append(Change(self.releases[at], self.tried[at], open_from, confirmed))
            previous = at
        if previous < len(self.releases) - 1 and self._telling():  # the newest ones cannot tell
            found.append(Change(self.releases[previous + 1], self.tried[previous + 1]))
        return found

    def to_json(self) -> Mapping[str, object]:
        untried = [at for at in range(len(self.releases)) if at not in self.tried]
        return {
            "changes": [vars(change) for change in self.changes()],
            "tried": {self.releases[at]: self.tried[at] for at in sorted(self.tried)},
            "torch_sources": {self.releases[at]: self.sources.get(at, "") for at in sorted(self.tried)},
            "inferred": {self.releases[at]: self.outcome_at(at) for at in untried if self.outcome_at(at)},
            "unknown": [self.releases[at] for at in untried if not self.outcome_at(at)],
        }
