"""Where a running operation comes from: its modules, and the line of the user's code."""

import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

# Not resolved: a kernel reaches the package through a link, and its frames name the link.
NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class Place:
    scope: tuple[str, ...]  # the running modules, outermost first
    source: str | None
    code: str

    @property
    def module(self) -> str:
        return self.scope[-1] if self.scope else ""


@contextmanager
def locating(
    model: torch.nn.Module | None, outermost: FrameType | None = None
) -> Iterator[Callable[[], Place]]:
    """Yields a function that says where the model is now. Lines from `outermost` outwards do not count."""
    scope: list[str] = []

    def leave(*_: Any) -> None:
        scope.pop()

    with ExitStack() as hooks:
        for name, module in model.named_modules() if model is not None else ():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = lambda *_, name=name: scope.append(name)  # noqa: E731
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield lambda: Place(tuple(scope), *_caller(outermost))


def _caller(outermost: FrameType | None) -> tuple[str | None, str]:
    """The innermost line of the user's code or, in a model made of torch.nn's modules alone, of those."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame and frame is not outermost:
        file = frame.f_code.co_filename
        if is_users(file):
            found = frame
            break
        if found is None and "/nn/modules/" in file:
            found = frame
        frame = frame.f_back
    return line_of(found, found.f_lineno) if found else (None, "")


def line_of(frame: FrameType, line: int) -> tuple[str, str]:
    file = frame.f_code.co_filename
    return f"{file}:{line}", linecache.getline(file, line).strip()


def is_users(file: str) -> bool:
    if file.startswith(("<ipython", "<stdin", "<string")):
        return True
    return not file.startswith(NOT_THE_USERS) and (
        not file.startswith(STANDARD_LIBRARY) or "-packages/" in file
    )
