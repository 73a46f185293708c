"""An exception reduced to what makes it the same failure in another run."""

import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from firstbad.errors import NO_COMPILER, SetupError

FAULTS_OF_THE_MACHINE = {"InvalidCxxCompiler": NO_COMPILER}


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str  # the first line
    function: str = ""  # the innermost frame
    file: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Sign the exception that a compiler's wrappers carry. A fault of the machine is raised instead."""
        while inner := getattr(error, "inner_exception", None) or error.__cause__:
            error = inner
        if isinstance(error, SetupError):
            raise error
        kind = type(error).__name__
        if kind in FAULTS_OF_THE_MACHINE:
            raise SetupError(FAULTS_OF_THE_MACHINE[kind]) from None
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
        frames = traceback.extract_tb(error.__traceback__)
        place = (frames[-1].name, Path(frames[-1].filename).name) if frames else ()
        return cls(kind, text.partition("\n")[0], *place)

    @property
    def signature(self) -> str:
        """The failure without the sizes, addresses and counters that change as a model shrinks."""
        return f"{self.kind} in {self.function}: {re.sub(r'0x[0-9a-f]+|[0-9]+', 'N', self.message)}"

    def __str__(self) -> str:
        telling = self.function and not self.function.startswith(("_", "<"))
        return f"{self.kind}{f' in {self.function}' if telling else ''}: {self.message}"
