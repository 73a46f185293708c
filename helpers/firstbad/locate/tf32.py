"""A verdict that holds under TF32, which keeps 10 mantissa bits of each operand of a matrix product.

An engine may use it whatever its flags say, and a real fault can be only ten times that noise. So the noise
is not guessed: the reference runs again with its operands cut down as a GPU cuts them.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from firstbad.locate.compare import Comparison
from firstbad.locate.expected import Expected, Leaves, Tf32
from firstbad.locate.isolate import can_fork
from firstbad.locate.leaves import as_array, dtype_name, is_array

LIMIT = 3.0  # a healthy engine has the emulation's error, give or take a few percent
FEW = 256  # with fewer elements than this, the emulation's own error may be small by luck
FAR = 0.1  # of the values. An error this large is not worth emulating for
ALIKE = 0.25  # correlation with the emulation's error. Weights round alike, however deep the model is


@dataclass
class UnderTf32(Expected):
    uses: Tf32 = Tf32()
    needs_evidence: bool = False  # nothing is known of the backend, so its error must look like TF32's

    def compare(self, actual: Leaves) -> Comparison:
        """One leaf that shows TF32's pattern vouches for those that are too small to show it."""
        found = super().compare(actual)
        if found.wrong and self.needs_evidence and actual.keys() == self.eager.keys():
            floats = (name for name, x in self.eager.items() if is_array(x) and dtype_name(x) == "float32")
            if any(self._looks_like_tf32(name, actual[name]) for name in floats):
                return replace(self, needs_evidence=False).compare(actual)
        return found

    def compare_one(self, name: str, actual: Any) -> Comparison:
        plain, eager = super().compare_one(name, actual), self.eager[name]
        if not plain.wrong or not is_array(eager) or plain.kind != "value":
            return plain
        if self.needs_evidence and not self._looks_like_tf32(name, actual):
            return plain
        if not (rounded := self._emulation(name, self.uses)):
            return plain
        emulated, exact = as_array(rounded.eager[name]), as_array(rounded.exact[name])
        if dtype_name(eager) != "float32" or np.array_equal(emulated, as_array(eager)):
            return rounded.compare_one(name, actual)  # for its near ties, and for a GPU whose eager is TF32
        how: dict[str, Any] = {"held_as": "float16"} if emulated.size < FEW else {"limit": LIMIT}
        found = replace(rounded, **how).compare_one(name, actual)
        if found.wrong and (truncated := self._emulation(name, replace(self.uses, truncates=True))):
            # Truncating has a bias that would hide a fault. So the result must have that very bias.
            centre = as_array(truncated.eager[name])
            with np.errstate(invalid="ignore"):
                noisy = np.where(np.isfinite(centre), centre + (emulated - exact), centre).astype(np.float32)
            biased = replace(rounded, eager={name: noisy}, exact={name: centre}, **how)
            if not (near := biased.by_rounding(name, actual)).wrong:
                found = near
        return replace(found, as_tf32=True)

    def _emulation(self, name: str, tf32: Tf32) -> Expected | None:
        found = self.under_tf32(tf32)
        return found if found and np.shape(found.eager.get(name, ())) == np.shape(self.eager[name]) else None

    def _looks_like_tf32(self, name: str, actual: Any) -> bool:
        if not is_array(actual) or actual.shape != self.eager[name].shape:
            return False
        got, want = as_array(actual), as_array(self.eager[name])
        size = got.size
        if got.dtype.kind == "f" and np.nansum(abs(got - want)) > FAR * np.nansum(abs(want)):
            return False
        if size < FEW or dtype_name(actual) != "float32":  # these show no pattern
            if not can_fork():  # a GPU is at work
                return True
            if size < 2 or dtype_name(actual) != "float32":
                return False
        exact = np.nan_to_num(as_array(self.exact[name]).astype(float).ravel(), posinf=0, neginf=0)

        def pattern(leaf: Any) -> np.ndarray:
            """The error, less any change of scale: a fault has those too."""
            error = np.nan_to_num(as_array(leaf).ravel() - exact, posinf=0, neginf=0)
            error -= exact * (error @ exact) / (exact @ exact or 1)
            return error / (np.linalg.norm(error) or 1)

        ways = [
            self.uses,
            replace(self.uses, convolutions_truncate=False),
            replace(self.uses, truncates=True),
        ]
        emulations = (self._emulation(name, way) for way in ways)
        least = min(max(ALIKE, 4 / size**0.5), 0.9)
        return any(pattern(each.eager[name]) @ pattern(actual) > least for each in emulations if each)
