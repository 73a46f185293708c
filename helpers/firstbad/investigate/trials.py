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
from firstbad.torch_graphs.state import fresh
from firstbad.torch_graphs.tf32 import as_torch_allows


@dataclass(frozen=True, repr=False)
class ShownTrial(Trial):
    output: Any = None

    def __repr__(self) -> str:
        return f"{self.outcome}: {self.detail}"

    def _repr_html_(self) -> str:
        return banner(self.outcome, self.detail)


def _copies(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A run may write to its inputs. A model among them is not copied, or a later fix would miss it."""
    return fresh((args, kwargs), shared=filter(callable, [*args, *kwargs.values()]))


class Reference:
    """What `trusted(*args, **kwargs)` gives in eager, with the same in float64 to measure rounding by."""

    def __init__(self, trusted: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        def run(shadow: Shadow) -> Iterator[Leaves]:
            args, kwargs = _copies(*self._given)
            with shadow:
                output = trusted(*args, **kwargs)
            yield leaves(output)

        self._given = _copies(args, kwargs)
        (self._expected,) = map(as_torch_allows, expect(run))
        if not self._expected.eager:
            raise SetupError("The trusted function returned nothing to compare. Return its tensors.")

    def compare(self, output: Any) -> Comparison:
        return self._expected.compare(leaves(output))

    def judge(self, candidate: Callable[..., Any], crash: str = "") -> ShownTrial:
        """Call `candidate` on copies of the inputs. A failure that the pattern `crash` misses is `other`."""
        args, kwargs = _copies(*self._given)
        try:
            output = candidate(*args, **kwargs)
        except Exception as error:
            failure = Failure.of(error)
            return ShownTrial("crash" if re.search(crash, str(failure)) else "other", failure=failure)
        comparison = self.compare(output)
        return ShownTrial("wrong" if comparison.wrong else "clean", comparison, output=output)
