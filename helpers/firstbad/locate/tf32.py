"""A verdict that holds under TF32, which keeps 10 mantissa bits of each operand of a matrix product.

An engine may use it whatever its flags say, and a real fault can be only ten times that noise. So the noise
is not guessed: the reference runs again with its operands cut down as a GPU cuts them.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firstbad.locate.compare import Comparison, compare_leaf
from firstbad.locate.expected import Expected
from firstbad.locate.leaves import as_array, dtype_name, is_array

LIMIT = 3.0  # a healthy engine has the emulation's error, give or take a few percent
FEW = 256  # with fewer elements than this, the emulation's own error may be small by luck


@dataclass
class UnderTf32(Expected):
    @classmethod
    def around(cls, expected: Expected) -> "UnderTf32":
        return cls(
            expected.eager,
            expected.exact,
            expected.other_ways,
            expected.under_tf32,
            can_jump=expected.can_jump,
        )

    def compare_one(self, name: str, actual: Any) -> Comparison:
        plain, eager = super().compare_one(name, actual), self.eager[name]
        if not (self.under_tf32 and is_array(eager)) or plain.kind != "value":
            return plain
        if not (rounded := self.under_tf32(False)) or np.shape(rounded.eager.get(name, ())) != np.shape(
            eager
        ):
            return plain
        emulated, exact = as_array(rounded.eager[name]), as_array(rounded.exact[name])
        if dtype_name(eager) != "float32" or np.array_equal(emulated, as_array(eager)):
            return rounded.compare_one(name, actual) if plain.wrong else plain  # for its near ties
        how: dict[str, Any] = {"held_as": "float16"} if emulated.size < FEW else {"limit": LIMIT}
        found = replace(rounded, **how).compare_one(name, actual)
        if (
            found.wrong
            and (truncated := self.under_tf32(True))
            and np.shape(truncated.eager.get(name, ())) == exact.shape
        ):
            # Truncating has a bias that would hide a fault. So the result must have that very bias.
            centre = as_array(truncated.eager[name])
            with np.errstate(invalid="ignore"):
                noisy = np.where(np.isfinite(centre), centre + (emulated - exact), centre).astype(np.float32)
            biased = compare_leaf(name, actual, noisy, centre, **how)
            found = found if biased.wrong else biased
        return replace(plain, tolerance=found.tolerance) if not plain.wrong else found
