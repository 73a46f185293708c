"""Time a command as a whole process with cold compile caches, and watch the memory of all its children."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.05
SAMPLING_SHARE = 0.03  # of one core; reading a large process's pages is slow


@dataclass(frozen=True)
class Measure:
    seconds: float
    gigabytes: float  # the peak of the summed proportional set sizes, so that shared pages count once
    stopped: bool  # it ran out of time, so `seconds` is a lower bound
    output: str


def measure(command: str, folder: Path, most_seconds: float) -> Measure:
    with tempfile.TemporaryDirectory() as cold, tempfile.TemporaryFile("w+") as output:
        variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "TMPDIR": cold,  # Inductor's kernels and headers are cached under it
            "HF_HUB_OFFLINE": "1",
        }
        started, peak, stopped = time.monotonic(), 0, False
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env=os.environ | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while process.poll() is None and not (stopped := time.monotonic() - started > most_seconds):
                sampled = time.thread_time()
                peak = max(peak, _memory(process.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(SAMPLE_SECONDS, (time.thread_time() - sampled) / SAMPLING_SHARE))
            seconds = time.monotonic() - started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return Measure(seconds, peak / 1e9, stopped, output.read())


def _memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
