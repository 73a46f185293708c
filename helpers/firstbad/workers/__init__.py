"""Run work in other processes, so that a segfault, a hang or a spoilt GPU ends only that work.

A fork sees everything with nothing copied, and is thrown away after one piece of work. CUDA does not survive
a fork, and macOS has no safe one. There a worker is a fresh Python, which is sent its work and kept warm.
"""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from firstbad.errors import SetupError, unknown

Listen = Callable[[Any], None]
START_METHOD = "FIRSTBAD_START_METHOD"
MOST_AT_ONCE = 4
TO_START = 180  # further seconds for a fresh worker's imports and warm-up
LAUNCH = "import sys; sys.path[:] = sys.argv[1:]; from firstbad.workers.sending import serve; serve()"
LOCK = "in-use.lock"

_listener: ContextVar[Listen] = ContextVar("listener", default=lambda _: None)
_in_place = ContextVar("in_place", default="")


@dataclass(frozen=True)
class Died:
    cause: str  # a signal's name, an exit status, or the error that spoilt the GPU
    error: str = ""  # the class of that error
    waited: float = 0  # seconds, if it hung


class CannotSend(Exception):
    """A fresh process cannot be given this work, or would not do it as this one would."""


def tell(news: Any) -> None:
    """Pass news to whoever waits for this work."""
    _listener.get()(news)


def runs_in_place() -> str:
    """Why this work could not be sent, if so. Then what it changes stays changed."""
    return _in_place.get()


def cuda_has_started() -> bool:
    """Even torch.cuda.is_available() starts the driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _can_fork() -> bool:
    if (method := os.environ.get(START_METHOD) or "fork") not in ("fork", "spawn"):
        raise unknown(START_METHOD, method, ["fork", "spawn"])
    return (
        method == "fork" and sys.platform == "linux" and not (cuda_has_started() or _autograd_has_threads())
    )


def _autograd_has_threads() -> bool:
    """torch refuses a backward pass in a fork once it has started them."""
    with contextlib.suppress(OSError):  # a thread has just ended
        return any(x.read_bytes().startswith(b"pt_autograd") for x in Path("/proc/self/task").glob("*/comm"))
    return True


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. Those that a killed run has left are cleared first."""
    from filelock import FileLock

    for lock in Path(tempfile.gettempdir()).glob(f"firstbad-*/{LOCK}"):
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):  # its Timeout is an OSError
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix="firstbad-", ignore_cleanup_errors=True) as name,
        FileLock(claim := Path(name) / "claim"),
    ):
        claim.rename(Path(name) / LOCK)  # so that no other run ever finds it unlocked
        yield Path(name)


@dataclass
class Pool:
    folder: Path  # for the weights that workers map
    imports: Sequence[str] = ()  # a fresh worker loads these while it waits
    warm_up: Callable[[], None] | None = None  # set-up that all later work shares
    check: Callable[[], None] | None = None  # raises if a fresh worker does not reproduce this process
    cannot_send: str = ""  # why some work ran in this process
    _spawned: list["Worker"] = field(default_factory=list)
    _sender: Any = None
    _is_warm: bool = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._spawned:
            self._spawned.pop().stop()

    @property
    def size(self) -> int:
        """Each worker on a GPU holds the weights there."""
        return 1 if cuda_has_started() else min(os.cpu_count() or 1, MOST_AT_ONCE)

    def start(self, count: int) -> None:
        """Have that many fresh workers under way, if they will be needed."""
        while len(self._spawned) < count and not (_can_fork() or self.cannot_send):
            self._spawned.append(Worker.spawn(self.imports))

    def run(self, works: Sequence[Callable[[], Any]], limit: float, listen: Listen = tell) -> list[Any]:
        """The result of each, or a Died. One that tells nothing for `limit` seconds has hung."""
        if _can_fork():
            return self._in_forks(works, limit, listen)
        if not self.cannot_send:
            try:
                return self._in_fresh_workers(works, limit, listen)
            except CannotSend as error:
                self.cannot_send = str(error)
                self.__exit__()
        return [_here(work, listen, self.cannot_send) for work in works]

    def _in_forks(self, works: Sequence[Callable[[], Any]], limit: float, listen: Listen) -> list[Any]:
        with contextlib.ExitStack() as running:
            forks = []
            for work in works:
                forks.append(Worker.fork(work))
                running.callback(forks[-1].stop)
            if self.warm_up and not self._is_warm:
                self._is_warm = True
                self.warm_up()  # it shares the compiler's set-up with those, through the caches on disk
            return [each.result(limit, listen) for each in forks]

    def _in_fresh_workers(
        self, works: Sequence[Callable[[], Any]], limit: float, listen: Listen
    ) -> list[Any]:
        from firstbad.workers.sending import Sender

        self.start(len(works))
        if self._sender is None:
            self._sender = Sender(self.folder, self.warm_up, self.check)
        for worker in self._spawned:
            worker.prepare(self._sender)
        busy = self._spawned[: len(works)]
        for worker, work in zip(busy, works, strict=True):
            worker.send(self._sender.pack(work))
        results = [each.result(limit, listen) for each in busy]
        for worker in [each for each in busy if each.is_spent]:
            self._spawned.remove(worker)
            worker.stop()
        return results


def _here(work: Callable[[], Any], listen: Listen, reason: str) -> Any:
    outer = _listener.get()
    tokens = _in_place.set(reason), _listener.set(outer if listen is tell else listen)
    try:
        with contextlib.ExitStack() as undo:
            if "torch" in sys.modules:
                from firstbad.workers.torch_objects import in_place

                undo.enter_context(in_place())
            return work()
    finally:
        _in_place.reset(tokens[0])
        _listener.reset(tokens[1])


@dataclass
class Worker:
    pid: int
    connection: Connection
    has_started: bool  # on its work, so that the time limit counts
    is_prepared: bool = False
    is_spent: bool = False
    _status: int | None = None

    @classmethod
    def fork(cls, work: Callable[[], Any]) -> "Worker":
        openmp_is_safe = _release_openmp_threads()
        ours, theirs = Pipe()
        state = random.getstate()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which it never waits for
            pid = os.fork()
        if pid == 0:
            with as_a_worker(theirs):
                ours.close()
                random.setstate(state)
                gc.freeze()  # the destructor of an inherited object may wait for a thread that is not here
                if not openmp_is_safe and "torch" in sys.modules:
                    sys.modules["torch"].set_num_threads(1)
                theirs.send(("result", work()))
        theirs.close()
        return cls(pid, ours, has_started=True)

    @classmethod
    def spawn(cls, imports: Sequence[str]) -> "Worker":
        """multiprocessing's own spawn would run the user's script again, so only its pipe is used."""
        ours, theirs = Pipe()
        quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
        streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *quiet]
        command = [sys.executable, "-c", LAUNCH, *map(str, sys.path)]
        pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=streams, setpgroup=0)
        theirs.close()
        ours.send(list(imports))
        return cls(pid, ours, has_started=False)

    def prepare(self, sender: Any) -> None:
        if not self.is_prepared:
            self.is_prepared = True
            self.send(sender.introduction())

    def send(self, message: Path) -> None:
        self.has_started = False
        with contextlib.suppress(OSError):  # it has died, as `result` will find
            self.connection.send(message)

    def result(self, limit: float, listen: Listen) -> Any:
        while self._has_news(limit if self.has_started else limit + TO_START):
            try:
                kind, value = self.connection.recv()
            except (EOFError, OSError):
                self._has_ended(wait=True)
                break
            if kind == "told":
                listen(value)
            elif kind == "started":
                self.has_started = True
            elif kind == "raised":
                raise value
            else:
                self.is_spent = kind == "last result"
                return value
        self.is_spent = True
        if self._status == -signal.SIGKILL:
            raise SetupError(
                "The system killed the process, most likely for want of memory. Try smaller inputs."
            )
        if not self.has_started:
            how = "hung" if self._status is None else f"ended with status {self._status}"
            raise SetupError(f"A fresh process {how} while it imported the model and warmed the backend up.")
        if self._status is None:
            self.stop()
            return Died("it hung", waited=limit)
        return Died(signal.Signals(-self._status).name if self._status < 0 else f"exit status {self._status}")

    def _has_news(self, limit: float) -> bool:
        for _ in seconds(limit):
            if self.connection.poll(min(1, limit)):
                return True
            if self._has_ended():  # a process that it started may keep the pipe open
                return self.connection.poll()
        return False

    def _has_ended(self, wait: bool = False) -> bool:
        if self._status is None:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def stop(self) -> None:
        """With its own workers, and each compiler that any of them started."""
        import psutil

        if self.connection.closed:
            return
        self.connection.close()
        if not self._has_ended():
            for process in [*psutil.Process(self.pid).children(recursive=True), psutil.Process(self.pid)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._has_ended(wait=True)


def seconds(limit: float) -> Iterator[None]:
    """For a loop that waits up to `limit` seconds. Whoever waits for this process hears that it is alive."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        yield
        tell(None)


@contextlib.contextmanager
def as_a_worker(connection: Connection) -> Iterator[None]:
    """Cut off from the terminal. The process ends with the block."""
    status = 1
    try:
        os.setpgid(0, 0)
        end_with_parent()
        faulthandler.disable()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
        sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8")
        logging.disable()
        warnings.simplefilter("ignore")
        _listener.set(lambda news: connection.send(("told", news)))
        _in_place.set("")
        yield
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    except (SetupError, CannotSend) as error:
        connection.send(("raised", error))
    except BaseException:
        fault = f"This is a fault in firstbad. Please report it:\n{traceback.format_exc()}"
        connection.send(("raised", SetupError(fault)))
    finally:
        os._exit(status)


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.pythonapi.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _release_openmp_threads() -> bool:
    """GNU OpenMP hangs in a fork unless its idle threads are let go first. It starts new ones on demand."""
    runtime = ctypes.CDLL(None)
    if hasattr(runtime, "__kmpc_fork_call") or not hasattr(runtime, "GOMP_parallel"):
        return True  # LLVM's and Intel's look after themselves
    return hasattr(runtime, "omp_pause_resource_all") and runtime.omp_pause_resource_all(1) == 0
