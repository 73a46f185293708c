"""A notebook's own trials: any function beside a trusted one, and compiling with no cache."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.judge.compare import Comparison
from firstbad.judge.expected import Leaves
from firstbad.judge.leaves import leaves
from firstbad.judge.outcomes import Verdict
from firstbad.report.style import banner
from firstbad.subjects.torch.reference import expect
from firstbad.subjects.torch.shadow import Shadow, as_torch_allows
from firstbad.subjects.torch.state import fresh
from firstbad.torch_compat import no_cached_graphs


@dataclass(frozen=True, repr=False)
class ShownVerdict(Verdict):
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

    def judge(self, candidate: Callable[..., Any], crash: str = "") -> ShownVerdict:
        """Call `candidate` on copies of the inputs. A failure that the pattern `crash` misses is `other`."""
        args, kwargs = _copies(*self._given)
        outputs = []

        def run() -> Iterator[Leaves]:
            outputs.append(candidate(*args, **kwargs))
            yield leaves(outputs[0])

        found = Verdict.of([self._expected], run())
        is_other = found.outcome == "crash" and not re.search(crash, str(found.failure))
        outcome = "other" if is_other else found.outcome
        return ShownVerdict(outcome, found.comparison, found.failure, output=next(iter(outputs), None))


# torch.compile for experiments.


def cold_compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Like `torch.compile`, but every call compiles afresh, so no trial inherits another's graph."""

    def compiled(*args: Any, **kwargs: Any) -> Any:
        with no_cached_graphs():
            return torch.compile(function, **options)(*args, **kwargs)

    return compiled
