"""The contract of a backend.

A backend is a recipe: a few lines of Python that turn `model` into `compiled`. The same lines are run
in each trial, written into repro.py, and shown as a workaround, so what the user pastes is what was proven.
"""

import json
import keyword
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from firstbad.engines import standing_alone
from firstbad.locate.expected import Expected


@dataclass(frozen=True)
class Suspects:
    """What a backend is told when it is asked for workarounds."""

    stage: str | None
    modules: tuple[str, ...]  # the guilty ones that can be addressed by name
    has_children: bool  # does the model call any module?
    lowered: tuple[str, ...]  # the primitive operations in them
    values: tuple[str, ...]  # the tensors that they make
    mended_by: Callable[["Backend"], bool]  # tries a variant on the small repros alone


class Backend:
    name: ClassVar[str]
    title: ClassVar[str]  # how a sentence refers to it
    packages: ClassVar[tuple[str, ...]] = ("torch",)
    method: ClassVar[str] = "compiled"  # the file in firstbad.diagnosis that investigates it
    last_stage: ClassVar[str | None] = None
    flattens: ClassVar[bool] = False  # it may return a plain list of tensors for a nested output
    drops_constants: ClassVar[bool] = False  # its format has no place for an output that is no tensor
    stateless: ClassVar[bool] = False  # its format has no place for writes to buffers and inputs
    hides_state: ClassVar[bool] = False  # it keeps the model's buffers where they cannot be read
    traces_as: ClassVar[tuple[str, ...]] = ()  # what torch.compiler tells a model: "compiling", "exporting"
    sets_dtype: ClassVar[bool] = False  # it casts the model itself, and is judged against the original

    @property
    def compiles_each_shape(self) -> bool:
        """Then the inputs do not get the marks that make a dimension dynamic."""
        return False

    def recipe(self, dynamic: bool) -> str:
        """Code that sets `compiled` from `model`, `args`, `kwargs` and, if `dynamic`, `dynamic_shapes`.

        It may also read `calls`: each (args, kwargs) that will follow or, for an .onnx file, each feed.
        If it cannot run here, it raises an exception named NotRun, and the outcome is `skipped`.
        """
        raise NotImplementedError

    def script(self, dynamic: bool) -> str:
        """The recipe for repro.py, which cannot import firstbad."""
        return standing_alone(self.recipe(dynamic))

    def build(self, model: Any, **given: Any) -> Any:
        names = {"model": model, "args": (), "kwargs": {}, "dynamic_shapes": None, **given}
        exec(self.recipe(names["dynamic_shapes"] is not None), names)
        return names["compiled"]

    def needs(self) -> Sequence[str]:
        """The packages to import."""
        return self.packages

    def check(self) -> None:
        """Raise SetupError for settings that it cannot take, which must not pass for a crash."""

    def remarks(self, compiled: Any) -> list[str]:
        """What the user should know of a build."""
        return []

    def without_the_engine(self) -> "Backend | None":
        """As much of it as can be judged where its last stage cannot run."""
        return None

    def in_dtype(self, dtype: str | None) -> "Backend":
        """Itself, for a model in that dtype."""
        return self

    def yardstick(self, expected: Expected) -> Expected:
        """How its results are judged, if it may round more coarsely than eager does."""
        return expected

    def warm_up(self) -> None:
        """Pay once for the imports and set-up that every forked trial would otherwise pay for."""

    def stages(self) -> Sequence[tuple[str, "Backend"]]:
        """Variants that stop after each stage but the last. The first to show the bug names its stage."""
        return ()

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, "Backend"]]:
        """Variants that might avoid the bug, smallest change first, each with a sentence."""
        yield from ()


def module_source(name: str) -> str:
    """The expression for a module of `model`."""
    parts = name.split(".") if name else []
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return ".".join(["model", *parts])
    return f"model.get_submodule({json.dumps(name, ensure_ascii=False)})"
