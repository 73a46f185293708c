"""Run papermill on one notebook. It gets its own process, because it changes the working folder.

usage: python -m firstbad.sweep.papermill_process SCRATCH WORKING_FOLDER
"""

import contextlib
import json
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

KERNEL = "firstbad-run"
SOURCE, EXECUTED, PARAMETERS = "source.ipynb", "executed.ipynb", "parameters.json"
KERNEL_DIED = 3


def kill_run(marker: str) -> None:
    for process in _processes_of(marker):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _processes_of(marker: str) -> Iterator[psutil.Process]:
    """Found by an inherited variable, since the children of a dead kernel are no longer in any tree."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("FIRSTBAD_SOCKETS") == marker:
                yield process


def _end_with_the_sweep(scratch: Path, sockets: str) -> None:
    """The sweep holds the other end of standard input, and even kill -9 closes that."""
    os.read(0, 1)
    kill_run(sockets)
    for folder in (scratch, Path(sockets).parent):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(scratch: Path, working_folder: str) -> int:
    sockets = os.environ["FIRSTBAD_SOCKETS"]
    threading.Thread(target=_end_with_the_sweep, args=(scratch, sockets), daemon=True).start()
    with contextlib.suppress(OSError):  # when memory runs out, Linux should kill this run and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")

    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    try:
        papermill.execute_notebook(
            scratch / SOURCE,
            scratch / EXECUTED,
            parameters=json.loads((scratch / PARAMETERS).read_bytes()),
            kernel_name=KERNEL,
            language="python",
            progress_bar=False,
            start_timeout=180,
            cwd=working_folder,
            # Sockets in a private folder: runs cannot race for a port, and other users cannot connect.
            config=Config({"KernelManager": {"transport": "ipc", "ip": sockets}}),
        )
    except papermill.PapermillExecutionError:
        pass  # the saved notebook holds the exception
    except DeadKernelError:
        return KERNEL_DIED
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
