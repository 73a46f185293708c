"""Has a narrow dtype lost the answer? It always rounds, so the yardstick is its own epsilon."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from firstbad.locate import parts
from firstbad.locate.compare import EPSILON, Comparison, compare_leaf, norms, rough, worst
from firstbad.locate.expected import AFTER_THE_CALL, Expected, Leaves
from firstbad.locate.leaves import as_array, is_array

# In epsilons. Healthy pretrained models stay within 6 by root mean square and 40 by the largest element.
OF_THE_SPREAD, OF_THE_SIZE, OF_THE_LARGEST = 16, 4, 64
MASKED, SURELY_MASKED = -9e3, -1e8


@dataclass
class Narrowed(Expected):
    dtype: str = "float16"

    def compare(self, actual: Leaves) -> Comparison:
        names = [name for name in self.eager if not name.startswith(AFTER_THE_CALL)] or self.eager
        return worst(self.compare_one(name, actual.get(name, "missing")) for name in names)

    def compare_one(self, name: str, actual: Any) -> Comparison:
        original = self.eager[name]
        whole = compare_narrow(name, actual, original, self.dtype)
        if whole.wrong or not is_array(original) or as_array(original).dtype.kind != "f":
            return whole
        got, want = as_array(actual), as_array(original)
        got = np.where(_is_mask(got, want), want, got)
        values = parts.Values.of(got, want, want, self.dtype)
        return parts.worst_part(whole, values, self.spread(name, self.dtype))


def compare_narrow(name: str, actual: Any, original: Any, dtype: str) -> Comparison:
    if not (is_array(actual) or type(actual) is float) or as_array(original).dtype.kind not in "fc":
        return compare_leaf(name, actual, original, original)
    got, want = as_array(actual), as_array(original)
    got, want = (each.astype(np.result_type(want, float)) for each in (got, want))
    if got.shape == want.shape:
        masked = _is_mask(got, want)
        got, want = got[~masked], want[~masked]
    if (plain := compare_leaf(name, got, want, want)).mismatch:
        return Comparison(
            np.inf, 0, np.inf, name, plain.mismatch.replace("eager", "the original"), plain.kind
        )
    got, want = got[np.isfinite(want)], want[np.isfinite(want)]
    if not want.size:
        return Comparison(name=name)
    (largest, typical), (peak, size) = norms(abs(got - want)), norms(abs(want))
    epsilon = EPSILON[dtype]
    allowed = epsilon * max(OF_THE_SPREAD * float(want.std()), OF_THE_SIZE * size) or epsilon
    tolerance = epsilon * OF_THE_LARGEST * peak or epsilon
    excess = max(typical / allowed, largest / tolerance)
    return NarrowComparison(
        rough(largest),
        rough(largest / max(excess, 1e-30)),
        excess,
        name,
        tolerance=tolerance,
        size=rough(peak),
        sensitivity=allowed / size if size else 0.0,
    )


def _is_mask(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """A mask's fill does its job at any size."""
    masked = (got.real <= MASKED) & (want.real <= np.where(np.isinf(got), SURELY_MASKED, MASKED))
    with np.errstate(invalid="ignore"):
        return masked & (np.isinf(got) | (want.real <= SURELY_MASKED) | (abs(got - want) <= abs(want) / 64))


class NarrowComparison(Comparison):
    def __str__(self) -> str:
        if self.wrong:
            return f"{self.name} is off by {self.figures}, {self.excess:.2g} times what rounding explains"
        return f"within the rounding of that dtype (error {self.figures})"
