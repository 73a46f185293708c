"""Run work in a forked process.

A fork sees the user's model, classes, custom operations and settings with nothing pickled or copied.
Whatever it changes is thrown away, and a segfault ends only the fork.
"""

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import random
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NoReturn

from firstbad.errors import SetupError

Tell = Callable[[Any], None]


@dataclass(frozen=True)
class Died:
    cause: str  # a signal's name, or an exit status


def can_fork() -> bool:
    """CUDA does not survive a fork once its driver is started, as even torch.cuda.is_available() does."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return True
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != 0  # it fails until the driver is started


def isolated[T](work: Callable[[Tell], T], listen: Tell = lambda _: None) -> T | Died:
    """The result of `work(tell)`. What it tells on the way reaches `listen` in this process."""
    if not can_fork():
        return work(listen)
    with _forked(work) as child:
        return _result(*child, listen)


def side_by_side[T](
    works: Sequence[Callable[[], T]], here: Callable[[], None] = lambda: None
) -> list[T | Died]:
    """`here` runs in this process while the forks work."""
    if not can_fork():
        here()
        return [work() for work in works]
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(_forked(lambda _, work=work: work())) for work in works]  # type: ignore[misc]
        here()
        return [_result(*child, lambda _: None) for child in children]


@contextlib.contextmanager
def _forked(work: Callable[[Tell], Any]) -> Iterator[tuple[int, BinaryIO]]:
    openmp_is_safe = _release_openmp_threads()
    reading, writing = os.pipe()
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which the child never waits for
        pid = os.fork()
    if pid == 0:
        os.close(reading)
        random.setstate(state)
        _serve(work, os.fdopen(writing, "wb"), openmp_is_safe)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            yield pid, pipe
    except BaseException:
        _kill_descendants(pid)
        raise
    finally:
        for kill in (os.killpg, os.kill):  # the group holds any compiler that it started
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _kill_descendants(pid: int) -> None:
    """A fork that is cut short may have forks of its own, each with a compiler in a group of its own."""
    import psutil

    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _release_openmp_threads() -> bool:
    """GNU OpenMP hangs in a fork unless its idle threads are let go first. It starts new ones on demand."""
    runtime = ctypes.CDLL(None)
    if hasattr(runtime, "__kmpc_fork_call") or not hasattr(runtime, "GOMP_parallel"):
        return True  # LLVM's and Intel's look after themselves
    return hasattr(runtime, "omp_pause_resource_all") and runtime.omp_pause_resource_all(1) == 0


def _serve(work: Callable[[Tell], Any], pipe: BinaryIO, openmp_is_safe: bool) -> NoReturn:
    def send(kind: str, value: Any) -> None:
        pipe.write(pickle.dumps((kind, value)))
        pipe.flush()

    status = 1
    try:
        _detach()
        if not openmp_is_safe and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        send("result", work(lambda value: send("told", value)))
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    except SetupError as error:
        send("raised", error)
    except BaseException:
        send(
            "raised", SetupError(f"This is a fault in firstbad. Please report it:\n{traceback.format_exc()}")
        )
    finally:
        os._exit(status)


def end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.pythonapi.prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def _detach() -> None:
    os.setpgid(0, 0)
    end_with_parent()
    gc.freeze()  # the destructor of an inherited object may wait for a thread that is not here
    faulthandler.disable()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8")
    logging.disable()
    warnings.simplefilter("ignore")


def _result(pid: int, pipe: BinaryIO, listen: Tell) -> Any:
    while True:
        try:
            kind, value = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            break
        if kind == "result":
            return value
        if kind == "raised":
            raise value
        listen(value)
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    if ended.si_code == os.CLD_EXITED:
        return Died(f"exit status {ended.si_status}")
    if ended.si_status == signal.SIGKILL:
        raise SetupError("The system killed the process, most likely for want of memory. Try smaller inputs.")
    return Died(signal.Signals(ended.si_status).name)
