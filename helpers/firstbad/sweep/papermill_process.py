"""Run papermill on one notebook. It gets its own process, because it changes the working folder.

usage: python -m firstbad.sweep.papermill_process SCRATCH WORKING_FOLDER
"""

import json
import os
import sys
from pathlib import Path

KERNEL = "firstbad-run"
SOURCE, EXECUTED, PARAMETERS = "source.ipynb", "executed.ipynb", "parameters.json"
KERNEL_DIED = 3


def main(scratch: Path, working_folder: str) -> int:
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    # Sockets in a private folder: parallel runs cannot race for a port, and other users cannot connect.
    sockets = Config({"KernelManager": {"transport": "ipc", "ip": os.environ["FIRSTBAD_SOCKETS"]}})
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
            config=sockets,
        )
    except papermill.PapermillExecutionError:
        pass  # the saved notebook holds the exception
    except DeadKernelError:
        return KERNEL_DIED
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
