"""The outcome of one run: its comparison, or its failure and the lines that it names."""

import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, Literal

from firstbad.errors import NO_COMPILER, SetupError
from firstbad.judge.compare import Comparison, worst
from firstbad.judge.expected import Expected, Leaves
from firstbad.judge.leaves import Gradient
from firstbad.records import BUG_SHOWED, Outcome
from firstbad.workers import Died

Ending = Literal["raised", "died", "hung", "not run", "not built"]
KERNEL = re.compile(r"while running (\w+) node")  # two fusions may fail in the same words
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
    ending: Ending = "raised"  # an exception may state its own, as those of `engines` do
    waited: float = 0  # seconds, if it hung
    in_backward: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Sign the exception that a compiler's wrappers carry. A fault of the machine is raised instead."""
        trace = "".join(traceback.format_exception(error))
        raise_if_of_the_machine(error)
        in_backward = getattr(error, "firstbad_in_backward", False)
        while inner := getattr(error, "inner_exception", None) or error.__cause__:
            raise_if_of_the_machine(error := inner)
        kind = type(error).__name__
        text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
        frames = traceback.extract_tb(error.__traceback__)
        ending: Any = getattr(error, "build_ending", "raised")
        return cls(
            kind,
            text.partition("\n")[0][:400],
            frames[-1].name if frames else "",
            trace,
            ending,
            0,
            in_backward,
        )

    @classmethod
    def of_death(cls, died: Died) -> "Failure":
        if died.waited:
            return cls("Hang", f"it did not finish in {died.waited:g} s", ending="hung", waited=died.waited)
        if died.error:
            return cls(died.error, died.cause)
        return cls("ProcessDied", f"the process was killed ({died.cause})", ending="died")

    @property
    def words(self) -> list[str]:
        """The message without the sizes, addresses and node names that change as a model shrinks."""
        return [word for word in re.findall(r"[\w/.%]+", self.message) if not re.search(r"\d|[/%]", word)]

    def is_like(self, other: "Failure") -> bool:
        same_place = (self.kind, self.function) == (other.kind, other.function)
        same_place &= KERNEL.findall(self.message) == KERNEL.findall(other.message)
        return same_place and SequenceMatcher(None, self.words, other.words, autojunk=False).ratio() >= 0.75

    def __str__(self) -> str:
        telling = self.function and not self.function.startswith(("_", "<"))
        return f"{self.kind}{f' in {self.function}' if telling else ''}: {self.message}"


# The outcome of running a candidate once.

CLEARLY_WRONG = 10.0  # times what rounding explains


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    comparison: Comparison | None = None
    failure: Failure | None = None
    call: int = 0  # which of the inputs showed it
    ran_through: bool = False  # it is wrong, and no later call crashed
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(cls, expected: Sequence[Expected], results: Iterable[Leaves]) -> "Verdict":
        """`results` makes the calls, one at a time. A wrong one counts even if a later one raises."""
        made: list[Leaves] = []
        failure = None
        try:
            made.extend(results)
        except Exception as error:
            failure = Failure.of(error)
        comparisons = [wanted.compare(actual) for wanted, actual in zip(expected, made, strict=False)]
        for call, comparison in enumerate(comparisons):
            if comparison.wrong:
                return cls("wrong", comparison, call=call, ran_through=not failure)
        if failure:
            return cls("skipped" if failure.ending == "not run" else "crash", failure=failure, call=len(made))
        return cls("clean", worst(comparisons))

    @classmethod
    def of_death(cls, died: Died) -> "Verdict":
        return cls("crash", failure=Failure.of_death(died))

    @property
    def in_backward(self) -> bool:
        if self.failure:
            return self.failure.in_backward
        return bool(self.comparison and self.comparison.wrong and isinstance(self.comparison.name, Gradient))

    @property
    def hung(self) -> bool:
        return bool(self.failure and self.failure.ending == "hung")

    @property
    def error(self) -> float | None:
        return self.comparison.error if self.comparison else None

    @property
    def excess(self) -> float:
        return self.comparison.excess if self.comparison else 0.0

    @property
    def detail(self) -> str:
        if self.failure and self.outcome == "skipped":
            return self.failure.message
        return str(self.failure or self.comparison)

    def shows(self, bug: "Verdict") -> bool:
        """Is this the same bug? A search must not slip from it to another, or to a near miss of rounding."""
        if self.outcome != bug.outcome or bug.outcome not in BUG_SHOWED:
            return False
        if bug.in_backward != self.in_backward:
            return False
        if self.failure and bug.failure:
            return self.failure.is_like(bug.failure)
        return self.excess >= min(bug.excess**0.5, CLEARLY_WRONG)


# Source lines, as exporters store them and as users should see them.


def frames_in(trace: str) -> list[tuple[str, int, str]]:
    """The file, line and code of each frame of a printed stack."""
    frames = re.findall(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n +(?!File ")([^\n]*))?', trace)
    return [(file, int(line), code.strip()) for file, line, code in frames]


def user_line(trace: str) -> tuple[str | None, str]:
    """The innermost `file:line` of a printed stack that is outside torch, and the code there."""
    frames = frames_in(trace)
    outside = [
        frame for frame in frames if not re.search(r"-packages/torch/|/firstbad/\w+/\w+\.py|^<", frame[0])
    ]
    if not frames:
        return None, ""
    file, line, code = (outside or frames)[-1]
    return f"{file}:{line}", code


def _cell_name(file: str, line: int) -> str:
    """By the number that Jupyter shows beside it. A fresh worker knows only its text."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if named := shell and shell.compile.format_code_name(file):
        return f"cell {named[1]}"
    defined = re.findall(r"^(?:class|def) \w+", "".join(linecache.getlines(file)[:line]), re.MULTILINE)
    return f"cell with {defined[-1]}" if defined else "notebook cell"


def shorten(source: str) -> str:
    """Relative to the installed packages, the current folder or home, so that it names no user."""
    if installed := re.search(r"/(?:site|dist)-packages/(.+)", source):
        return installed[1]
    if cell := re.fullmatch(r"(.*/ipykernel_\d+/\d+\.py):(\d+)", source):
        return f"<{_cell_name(cell[1], int(cell[2]))}>:{cell[2]}"
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Path.home() raises for a user who has none
    for folder, prefix in ((Path.cwd(), ""), (home, "~/")):
        if folder != folder.parent and Path(source).is_relative_to(folder):
            return prefix + str(Path(source).relative_to(folder))
    return source
