"""See a running model's modules, torch calls and primitive operations, and the line that each comes from."""

import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from firstbad.subjects.torch.shadow import written_by
from firstbad.torch_compat import OpOverload

Visit = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # makes the call, and gives its result
Here = Callable[[], "Place"]


class EachCall(TorchFunctionMode):
    """Visits the torch calls as the user wrote them."""

    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self._visit = visit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._visit(function, args, kwargs or {})


class EachOperation(TorchDispatchMode):
    """Visits the primitive operations that they come down to."""

    supports_higher_order_operators = True

    def __init__(self, visit: Visit, before_write: Callable[[Any], None] = lambda _: None) -> None:
        super().__init__()
        self._visit, self._before_write = visit, before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        for tensor in written_by(op, args, kwargs):
            self._before_write(tensor)
        return self._visit(op, args, kwargs)


@contextmanager
def each_module(
    modules: Iterable[tuple[str, torch.nn.Module]],
    enter: Callable[[str, torch.nn.Module, Any, dict[str, Any]], None],
    leave: Callable[[str, Any], None],
    as_given: bool = True,
) -> Iterator[None]:
    """`enter` gets the arguments `as_given`, or as the module's own hooks leave them.

    `leave` gets the output, which is None if the module raises.
    """
    with ExitStack() as hooks:
        for name, module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                before = partial(enter, name)
                after = lambda _, __, output, name=name: leave(name, output)  # noqa: E731
                hooks.enter_context(
                    module.register_forward_pre_hook(before, prepend=as_given, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield


# Not resolved: a kernel reaches the package through a link, and its frames name the link.
NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", "<")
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

    with each_module(
        model.named_modules() if model is not None else (), lambda name, *_: scope.append(name), leave
    ):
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
