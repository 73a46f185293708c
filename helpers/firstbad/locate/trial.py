"""The outcome of running a candidate once."""

from dataclasses import dataclass

from firstbad.locate.compare import Comparison
from firstbad.locate.failure import Failure
from firstbad.records import BUG_SHOWED, Outcome

CLEARLY_WRONG = 10.0  # times what rounding explains


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    comparison: Comparison | None = None
    failure: Failure | None = None
    call: int = 0  # which of the inputs showed it
    ran_through: bool = False  # it is wrong, and no later call crashed
    remarks: tuple[str, ...] = ()

    @property
    def error(self) -> float | None:
        return self.comparison.error if self.comparison else None

    @property
    def excess(self) -> float:
        return self.comparison.excess if self.comparison else 0.0

    @property
    def detail(self) -> str:
        if self.failure and self.outcome == "skipped":
            return self.failure.message
        return str(self.failure or self.comparison)

    def shows(self, bug: "Trial") -> bool:
        """Is this the same bug? A search must not slip from it to another, or to a near miss of rounding."""
        if self.outcome != bug.outcome or bug.outcome not in BUG_SHOWED:
            return False
        if self.failure and bug.failure:
            return self.failure.is_like(bug.failure)
        return self.excess >= min(bug.excess**0.5, CLEARLY_WRONG)
