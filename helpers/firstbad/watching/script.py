"""Run a script in this process, as `python SCRIPT ARGUMENTS` would."""

import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType


def run_script(path: Path, arguments: Sequence[str]) -> BaseException | None:
    """Returns what ended it early, once that has been printed as Python prints it."""
    # runpy would put the old __main__ back, and then the script's classes would have no source.
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = file = str(path.absolute())
    main.__loader__ = loader = SourceFileLoader("__main__", file)
    sys.argv[:], sys.path[0] = [str(path), *arguments], str(path.resolve().parent)
    try:
        exec(loader.source_to_code(path.read_bytes(), file), vars(main))
        for thread in threading.enumerate():  # a server may be all that is left
            if not (thread.daemon or thread is threading.current_thread() or _is_a_pools(thread)):
                thread.join()
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
        return leaving if leaving.code else None
    except BaseException as error:
        inner = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(inner), inner)
        return error
    finally:
        sys.stdout.flush()
    return None


def _is_a_pools(thread: threading.Thread) -> bool:
    """Such a thread waits for work until Python itself ends."""
    origin = getattr(thread, "_target", None) or type(thread)
    return str(getattr(origin, "__module__", "")).startswith("concurrent.")
