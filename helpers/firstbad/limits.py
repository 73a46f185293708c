"""How much firstbad takes. Each limit is checked before the work that it would make hopeless."""

from dataclasses import dataclass

from firstbad.errors import SetupError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    advice: str

    def check(self, amount: int, subject: str) -> None:
        if amount > self.most:
            raise SetupError(
                f"{subject} has {amount:,} {self.unit}, and the limit is {self.most:,}. {self.advice}"
            )


INPUT_BYTES = Limit(2**34, "bytes", "A few rows of a batch are enough.")
MADE_UP_BYTES = Limit(2**30, "bytes", "Export it with smaller or dynamic shapes, or pass --inputs.")
CALLS = Limit(1_000, "calls", "Keep those that show the fault.")
ONNX_BYTES = Limit(2**31 - 1, "bytes", "No protobuf can hold more: save its weights as external data.")
ONNX_NODES = Limit(500_000, "nodes", "Cut out a part with onnx.utils.extract_model.")
TEXT_BYTES = Limit(2**28, "bytes", "Check the path, or clear a notebook's outputs.")
