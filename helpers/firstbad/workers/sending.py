"""Send work to a fresh process. Large arrays go through files, which are written once and then mapped."""

import _thread
import contextlib
import functools
import linecache
import marshal
import os
import pickle
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import import_module
from io import BytesIO
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from firstbad.errors import SetupError
from firstbad.workers import CannotSend, as_a_worker
from firstbad.workers.carrying import Program, displaced, is_found_by_name, is_importable, module_of, original

SMALLEST_MAPPED = 2**16  # bytes
_files: dict[int, Path] = {}  # by the id of each living array or storage whose bytes are in a file


def remember(holder: Any, path: Path) -> Any:
    _files[id(holder)] = path
    weakref.finalize(holder, _files.pop, id(holder), None)
    return holder


class Sender:
    def __init__(self, folder: Path, warm_up: Any, check: Any) -> None:
        self._folder, self._warm_up, self._check = folder, warm_up, check
        self._program = Program.of_this_process(self.dumps)

    def introduction(self) -> Path:
        """What a worker needs before any work. Only the first is checked."""
        check, self._check = self._check, None
        return self._message(self._program, [self._warm_up, check])

    def pack(self, work: Callable[[], Any]) -> Path:
        return self._message(None, [work])

    def _message(self, program: Program | None, works: list[Any]) -> Path:
        """In a file, so that sending never waits for a worker that is busy."""
        settings = _torch_objects().Settings() if "torch" in sys.modules else None
        message = program, self.dumps((settings, list(filter(None, works))))
        (path := self._new_file()).write_bytes(pickle.dumps(message))
        return path

    def dumps(self, value: Any) -> bytes:
        pickler = Pickler(stream := BytesIO(), self)
        try:
            with warnings.catch_warnings(action="ignore"):  # such as torch's, of hooks that do get sent
                pickler.dump(value)
            pickler.dump(_Call(_add_sources, pickler.sources))
        except OSError as error:
            raise SetupError(f"Cannot write to {self._folder} ({error.strerror}). Set TMPDIR.") from error
        except Exception as error:
            raise CannotSend(_in_words(error)) from error
        return stream.getvalue()

    def file_of(self, holder: Any, write: Callable[[Path], object]) -> Path:
        """Runs put back whatever they change, so the file stays true for as long as its holder lives."""
        if not (path := _files.get(id(holder))) or not path.exists():
            write(path := self._new_file())
            weakref.finalize(remember(holder, path), _remove, path, os.getpid())
        return path

    def _new_file(self) -> Path:
        handle, name = tempfile.mkstemp(".npy", dir=self._folder)
        os.close(handle)
        return Path(name)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)


def loads(data: bytes) -> Any:
    reader = pickle.Unpickler(BytesIO(data))
    return reader.load(), reader.load()


class _Call:
    """Arrives as the result of that call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


class Pickler(cloudpickle.Pickler):
    """cloudpickle sends what a notebook or a script defines. This adds what it refuses, or gets wrong."""

    def __init__(self, stream: BytesIO, sender: Sender) -> None:
        super().__init__(stream)
        self._sender = sender
        self._torch = _torch_objects() if "torch" in sys.modules else None
        self.sources: dict[str, Any] = {}  # of code that is in no file, such as a cell's

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if isinstance(value, type) and (name := displaced(value)):
            return original, name
        if kind is CodeType:
            if not Path(value.co_filename).is_file():
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the name of its file
        if kind is np.ndarray and value.nbytes >= SMALLEST_MAPPED and value.dtype.char in "?bBhHiIlLefdFD":
            return _mapped_array, (self._sender.file_of(value, lambda path: np.save(path, value)),)
        if kind in (_thread.LockType, _thread.RLock):
            return _new_lock, (kind is _thread.RLock,)
        if kind is ContextVar:
            with contextlib.suppress(LookupError):
                return functools.partial(ContextVar, default=value.get()), (value.name,)
            return ContextVar, (value.name,)
        if kind is threading.local:
            return kind, (), dict(vars(value))
        if kind is functools._lru_cache_wrapper and not is_found_by_name(value):
            return functools.cache, (value.__wrapped__,)
        if issubclass(kind, ModuleType) and sys.modules.get(module := value.__name__) is value:
            return import_module, (module,)
        if self._torch and (found := self._torch.reduce(value, self._sender)):
            return found
        return super().reducer_override(value)

    def _function(self, function: Any) -> Any:
        if is_found_by_name(function):
            return NotImplemented
        if name := displaced(function):
            return original, name
        if self._torch and (found := self._torch.reduce_compiled(function)):
            return found
        make, (code, names, *rest), (attributes, slots), *end = self._dynamic_function_reduce(function)
        # Dynamo looks for a function's globals in its module, so they must be that module's own.
        if home := module_of(function):
            names = _Call(vars, _Call(import_module, home.__name__))
            slots["__globals__"] = {} if is_importable(home) else slots["__globals__"]
        return make, (code, names, *rest), (attributes, slots), *end


def _mapped_array(path: Path) -> np.ndarray:
    return remember(np.asarray(np.load(path, mmap_mode="c")), path)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _add_sources(sources: dict[str, list[str]]) -> None:
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)


def _torch_objects() -> Any:
    from firstbad.workers import torch_objects

    return torch_objects


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"


def serve() -> None:
    """The life of a fresh worker."""
    with as_a_worker(connection := Connection(os.dup(0))):
        for name in connection.recv():
            with contextlib.suppress(Exception):  # the work will say why
                import_module(name)
        while True:
            path = connection.recv()
            program, data = pickle.loads(path.read_bytes())
            path.unlink()
            if program:
                _prepare(program, data)
            else:
                connection.send(_work(data, connection))


@contextlib.contextmanager
def _receiving() -> Iterator[None]:
    try:
        yield
    except (SetupError, CannotSend):
        raise
    except (Exception, SystemExit) as error:
        raise CannotSend(_in_words(error)) from error


def _prepare(program: Program, data: bytes) -> None:
    with _receiving():
        program.install(lambda each: loads(each)[0])
        (settings, works), _ = loads(data)
        with settings.in_a_worker() if settings else contextlib.nullcontext():
            for work in works:
                work()


def _work(data: bytes, connection: Connection) -> tuple[str, Any]:
    with _receiving():
        (settings, (work,)), _ = loads(data)
    connection.send(("started", None))
    return _torch_objects().run(work, settings) if settings else ("result", work())
