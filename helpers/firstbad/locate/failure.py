"""An exception reduced to what makes it the same failure in another run."""

import re
import traceback
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from firstbad.errors import NO_COMPILER, SetupError

DIED, NOT_RUN = "ProcessDied", "NotRun"
FAULTS_OF_THE_MACHINE = {
    "InvalidCxxCompiler": NO_COMPILER,
    "MemoryError": "There is not enough memory. Try smaller inputs.",
}


@dataclass(frozen=True)
class Failure:
    kind: str
    message: str  # the first line
    function: str = ""  # the innermost frame
    trace: str = field(default="", compare=False, repr=False)  # everything, for the lines that it names

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Sign the exception that a compiler's wrappers carry. A fault of the machine is raised instead."""
        trace = "".join(traceback.format_exception(error))
        while inner := getattr(error, "inner_exception", None) or error.__cause__:
            error = inner
        if isinstance(error, SetupError):
            raise error
        kind = type(error).__name__
        if kind in FAULTS_OF_THE_MACHINE:
            raise SetupError(FAULTS_OF_THE_MACHINE[kind]) from None
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
        frames = traceback.extract_tb(error.__traceback__)
        return cls(kind, text.partition("\n")[0][:400], frames[-1].name if frames else "", trace)

    @property
    def words(self) -> list[str]:
        """The message without the sizes, addresses and node names that change as a model shrinks."""
        return [word for word in re.findall(r"[\w/.%]+", self.message) if not re.search(r"\d|[/%]", word)]

    def is_like(self, other: "Failure") -> bool:
        same_place = (self.kind, self.function) == (other.kind, other.function)
        return same_place and SequenceMatcher(None, self.words, other.words, autojunk=False).ratio() >= 0.75

    def __str__(self) -> str:
        telling = self.function and not self.function.startswith(("_", "<"))
        return f"{self.kind}{f' in {self.function}' if telling else ''}: {self.message}"
