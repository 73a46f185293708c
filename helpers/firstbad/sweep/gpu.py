"""The GPU of this machine, and the runs that were recorded on one."""

import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path

from firstbad import workbook
from firstbad.records import Run, read_results, write_json

RECORDED = Path("data/recorded")


@cache
def gpu() -> dict[str, str]:
    """The first GPU's name and driver, or nothing."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    name, _, driver = done.stdout.partition("\n")[0].rpartition(", ")
    return {"gpu": name, "driver": driver} if name and done.returncode == 0 else {}


def write_record(runs: Sequence[Run], hardware: dict[str, str]) -> Path | None:
    """Keep the live verdicts. A stand-in needs no GPU, so it is not worth a record."""
    stamp = {"date": str(date.today()), **hardware}
    kept = [
        replace(run, evidence="recorded", hardware=stamp, page=None) for run in runs if run.evidence == "live"
    ]
    if not kept:
        return None
    folder = workbook.root() / RECORDED
    folder.mkdir(exist_ok=True)
    path = workbook.unused_folder(folder, re.sub(r"\W+", "-", hardware["gpu"].lower())).with_suffix(".json")
    write_json(path, runs=[run.to_json() for run in kept])
    return path


def recorded_runs(notebooks: Collection[str]) -> list[Run]:
    files = sorted((workbook.root() / RECORDED).glob("*.json"))
    runs = (run for path in files for run in read_results(path) if run.notebook in notebooks)
    return [replace(run, evidence="recorded", page=None) for run in runs]
