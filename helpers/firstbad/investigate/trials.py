"""Run a candidate beside a trusted function, and name the outcome."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.locate.compare import Comparison, compare
from firstbad.locate.failure import Failure
from firstbad.locate.leaves import leaves
from firstbad.locate.shadow import Shadow
from firstbad.records import Outcome
from firstbad.report.style import banner


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    comparison: Comparison | None = None
    failure: Failure | None = None
    output: Any = None

    @property
    def error(self) -> float | None:
        return self.comparison.error if self.comparison else None

    @property
    def detail(self) -> str:
        return str(self.failure or self.comparison)

    def __repr__(self) -> str:
        return f"{self.outcome}: {self.detail}"

    def _repr_html_(self) -> str:
        return banner(self.outcome, self.detail)


class Reference:
    """What `trusted(*args, **kwargs)` gives in eager, with the same in float64 to measure rounding by."""

    def __init__(self, trusted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs
        with Shadow() as shadow:
            self.output = trusted(*args, **kwargs)
        found = leaves(self.output)
        if not found:
            raise SetupError("The trusted function returned nothing to compare. Return its tensors.")
        # Copies, in case a candidate writes to a tensor that the trusted function returned.
        self._eager = {name: _copy(leaf) for name, leaf in found.items()}
        self._exact = {name: _copy(shadow.of(leaf)) for name, leaf in found.items()}

    def compare(self, output: Any) -> Comparison:
        return compare(leaves(output), self._eager, self._exact)

    def judge(self, candidate: Callable[..., Any], crash: str = "") -> Trial:
        """Call `candidate` on the same inputs. A failure that the pattern `crash` misses is `other`."""
        try:
            output = candidate(*self._args, **self._kwargs)
        except Exception as error:
            failure = Failure.of(error)
            return Trial("crash" if re.search(crash, str(failure)) else "other", failure=failure)
        comparison = self.compare(output)
        return Trial("wrong" if comparison.wrong else "clean", comparison, output=output)


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
