"""One line that says what long work is doing, in a notebook or a terminal."""

import sys
import time
from typing import Any


class Status:
    def __init__(self, shown: bool) -> None:
        self.doing = "starting"
        self._shown, self._started = shown, time.monotonic()
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._handle: Any = None
        self.in_notebook = hasattr(shell, "kernel")

    def __enter__(self) -> "Status":
        return self

    def show(self, doing: str) -> None:
        if self._shown and doing != self.doing:
            self._write(self._line(doing))
        self.doing = doing

    def tick(self) -> None:
        """Move the clock on, where the line is rewritten and not repeated."""
        if self._shown and (self.in_notebook or sys.stderr.isatty()):
            self._write(self._line(self.doing))

    def _line(self, doing: str) -> str:
        return f"[{time.monotonic() - self._started:3.0f} s] {doing}"

    def __exit__(self, *_: object) -> None:
        if self._shown:
            self._write("")

    def _write(self, line: str) -> None:
        if self.in_notebook:
            from IPython.display import DisplayHandle

            first, self._handle = self._handle is None, self._handle or DisplayHandle()
            (self._handle.display if first else self._handle.update)({"text/plain": line}, raw=True)
        elif sys.stderr.isatty():
            print(f"\r\x1b[K{line[:78]}", end="", file=sys.stderr, flush=True)
        elif line:
            print(line, file=sys.stderr, flush=True)
