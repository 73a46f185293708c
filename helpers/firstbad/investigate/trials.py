"""Run a candidate beside a trusted function, and name the outcome."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from firstbad.errors import SetupError
from firstbad.locate.compare import Comparison
from firstbad.locate.expected import Leaves
from firstbad.locate.failure import Failure
from firstbad.locate.leaves import leaves
from firstbad.locate.trial import Trial
from firstbad.report.style import banner
from firstbad.torch_graphs.reference import expect
from firstbad.torch_graphs.shadow import Shadow


@dataclass(frozen=True, repr=False)
class ShownTrial(Trial):
    output: Any = None

    def __repr__(self) -> str:
        return f"{self.outcome}: {self.detail}"

    def _repr_html_(self) -> str:
        return banner(self.outcome, self.detail)


class Reference:
    """What `trusted(*args, **kwargs)` gives in eager, with the same in float64 to measure rounding by."""

    def __init__(self, trusted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        def run(shadow: Shadow) -> Iterator[Leaves]:
            with shadow:
                output = trusted(*args, **kwargs)
            yield leaves(output)

        self._args, self._kwargs = args, kwargs
        (self._expected,) = expect(run)
        if not self._expected.eager:
            raise SetupError("The trusted function returned nothing to compare. Return its tensors.")

    def compare(self, output: Any) -> Comparison:
        return self._expected.compare(leaves(output))

    def judge(self, candidate: Callable[..., Any], crash: str = "") -> ShownTrial:
        """Call `candidate` on the same inputs. A failure that the pattern `crash` misses is `other`."""
        try:
            output = candidate(*self._args, **self._kwargs)
        except Exception as error:
            failure = Failure.of(error)
            return ShownTrial("crash" if re.search(crash, str(failure)) else "other", failure=failure)
        comparison = self.compare(output)
        return ShownTrial("wrong" if comparison.wrong else "clean", comparison, output=output)
