"""See chosen functions start, without wrapping them: whoever holds one already is seen too."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType

from firstbad.errors import SetupError

TOOL_IDS = (4, 3, 5, 2)  # debuggers and coverage have the first two


@contextmanager
def monitoring(on_start: Callable[[FrameType], None]) -> Iterator[Callable[[CodeType], None]]:
    """Yields a function that adds code to those that are monitored."""
    monitor, codes = sys.monitoring, []
    tool = next((each for each in TOOL_IDS if monitor.get_tool(each) is None), None)
    if tool is None:
        raise SetupError("Other tools hold every id of sys.monitoring. Turn off a profiler or a debugger.")

    def started(code: CodeType, _: int) -> None:
        on_start(next(frame for frame in stack_of(sys._getframe()) if frame.f_code is code))

    def add(code: CodeType) -> None:
        from firstbad.torch_compat import never_compiled

        monitor.register_callback(tool, monitor.events.PY_START, never_compiled(started))
        codes.append(code)
        monitor.set_local_events(tool, code, monitor.events.PY_START)

    monitor.use_tool_id(tool, "firstbad")
    try:
        yield add
    finally:
        for code in codes:
            monitor.set_local_events(tool, code, 0)
        monitor.register_callback(tool, monitor.events.PY_START, None)
        monitor.free_tool_id(tool)


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
