"""Has a narrow dtype lost the answer? It always rounds, so the yardstick is its own epsilon."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from firstbad.locate.compare import EPSILON, Comparison, compare_leaf, norms, worst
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
        return compare_narrow(name, actual, self.eager[name], self.dtype)


def compare_narrow(name: str, actual: Any, original: Any, dtype: str) -> Comparison:
    if not (is_array(actual) or type(actual) is float) or as_array(original).dtype.kind not in "fc":
        return compare_leaf(name, actual, original, original)
    got, want = as_array(actual), as_array(original)
    got, want = (each.astype(np.result_type(want, float)) for each in (got, want))
    if got.shape == want.shape:
        # A mask's fill does its job at any size.
        masked = (got.real <= MASKED) & (want.real <= np.where(np.isinf(got), SURELY_MASKED, MASKED))
        masked &= np.isinf(got) | (want.real <= SURELY_MASKED) | (abs(got - want) <= abs(want) / 64)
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
    return NarrowComparison(largest, largest / max(excess, 1e-30), excess, name, tolerance=tolerance)


class NarrowComparison(Comparison):
    def __str__(self) -> str:
        if self.wrong:
            return f"{self.name} is off by {self.error:.2g}, {self.excess:.2g} times what rounding explains"
        return f"within the rounding of that dtype (error {self.error:.2g})"
