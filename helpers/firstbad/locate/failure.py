"""An exception reduced to what makes it the same failure in another run."""

import re
import traceback
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from firstbad.errors import NO_COMPILER, SetupError

DIED, NOT_RUN = "ProcessDied", "NotRun"
NO_MEMORY = "There is not enough memory. Try smaller inputs, or a machine with more."
# By a pattern of the exception's class and message.
FAULTS_OF_THE_MACHINE = {
    r"^InvalidCxxCompiler": NO_COMPILER,
    r"^\w*MemoryError|(can't|Cannot|Failed to) allocate memory|std::bad_alloc|_STATUS_ALLOC_FAILED"
    r"|CUDA (driver )?error: out of memory|OutOfMemory|\(out of memory\)": NO_MEMORY,
    r"No space left on device|Disk quota exceeded": "The disk is full. Free some space, or set TMPDIR.",
    r"^TritonMissing|Cannot find a working triton": "torch.compile needs Triton on a GPU. Install triton.",
    r"Failed to find C compiler": "Triton needs a C compiler, and none was found. Install one, or set CC.",
    r"^GPUTooOldForTriton|too old to be supported by the triton|no kernel image is available": (
        "This GPU is too old for this build of torch, or too new. Use another release, or another GPU."
    ),
    r"Found no NVIDIA driver|NVIDIA driver on your system is too old|driver version is insufficient": (
        "There is no NVIDIA driver, or it is too old for this build of torch. Install a newer one."
    ),
}


def raise_if_of_the_machine(error: BaseException) -> None:
    """Neither the model nor the backend is to blame for these, so they end the diagnosis."""
    if isinstance(error, SetupError):
        raise error
    for pattern, advice in FAULTS_OF_THE_MACHINE.items():
        if re.search(pattern, f"{type(error).__name__}: {error}"):
            raise SetupError(advice) from None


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
        raise_if_of_the_machine(error)
        while inner := getattr(error, "inner_exception", None) or error.__cause__:
            raise_if_of_the_machine(error := inner)
        kind = type(error).__name__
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
