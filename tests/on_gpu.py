"""Everything that needs a GPU, in one command that needs no network: python tests/on_gpu.py

It uses the Python that runs it, goes on after a failure, and leaves DIR/gpu.tar.gz with each log and record.
With no GPU it is a rehearsal: all runs as far as it can, and what needs an engine is `skipped`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from xml.etree import ElementTree

import click

from firstbad.records import write_json
from firstbad.sweep.interpreter import RECORDED, gpu

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("cases", "tests", "notebooks")
SECONDS = 450  # of one part, so that it fits a GPU that is lent for a few minutes at a time
AT_ONCE = max(1, min((os.cpu_count() or 1) // 2, 8))


def call(log, deadline, *arguments):
    variables = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
    command = [sys.executable, "-m", *map(str, arguments)]
    with log.open("w") as stream:
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=stream, stderr=stream)
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that it writes what it has
            time.sleep(10)
            process.kill()
            print("The part ran out of time.", file=stream)


def cases(folder, deadline, source):
    """`source` has MODEL files, and an answers.json with the flags, outcome and module of each."""
    answers = json.loads((source / "answers.json").read_bytes()) if source else {}

    def diagnose(name):
        answer, out = answers[name], folder / name
        flags = [source.resolve() / f"{name}.py", *answer["flags"], "--out", out]
        call(folder / f"{name}.log", deadline, "firstbad", "diagnose", *flags)
        if not (out / "diagnosis.json").exists():
            return {"name": name, "result": "failed"}
        found = json.loads((out / "diagnosis.json").read_bytes())
        modules = [each["module"] for each in found["culprits"]]
        is_right = found["outcome"] == answer["outcome"] and answer.get("module") == next(iter(modules), None)
        kept = {key: found[key] for key in ("backend", "outcome", "detail", "versions", "seconds")}
        return {
            "name": name,
            "result": "skipped" if found["outcome"] == "skipped" else "passed" if is_right else "failed",
            **kept,
            "culprits": [
                {key: each[key] for key in ("module", "ops", "stage")} for each in found["culprits"]
            ],
            "repro_confirmed": found["repro"] and found["repro"]["confirmed"],
            "workaround": found["workaround"]
            and {key: found["workaround"][key] for key in ("summary", "verified")},
        }

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(diagnose, answers))


def tests(folder, deadline, _):
    report = folder / "junit.xml"
    options = [
        "-m",
        "gpu",
        "tests/test_gpu.py",
        "--numprocesses",
        AT_ONCE,
        "--dist",
        "worksteal",
        "--tb=short",
    ]
    call(folder / "pytest.log", deadline, "pytest", *options, "--junitxml", report)
    found = []
    for test in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        marks = {each.tag for each in test}
        result = "failed" if marks & {"failure", "error"} else "skipped" if "skipped" in marks else "passed"
        found.append({"name": test.get("name"), "result": result})
    finished = "ran out of time" not in (folder / "pytest.log").read_text()
    return found if found and finished else [*found, {"name": "pytest", "result": "failed"}]


def notebooks(folder, deadline, _):
    before = set((ROOT / RECORDED).glob("*.json"))
    options = ["--env", sys.executable, "--force", "--jobs", AT_ONCE, "--out", folder / "report"]
    on_the_gpu = ["-p", "device", "cuda", "--record"] if gpu() else []
    call(folder / "run.log", deadline, "firstbad", "run", *options, *on_the_gpu)
    for record in set((ROOT / RECORDED).glob("*.json")) - before:
        shutil.copy(record, folder)
    if not (results := folder / "report/results.json").exists():
        return [{"name": "firstbad run", "result": "failed"}]
    runs = [run for run in json.loads(results.read_bytes())["runs"] if run["evidence"] != "recorded"]
    return [
        {
            "name": run["notebook"],
            "result": "failed" if run["outcome"] == "error" or run["fix_verified"] is False else "passed",
            **{key: run[key] for key in ("outcome", "evidence", "fix_verified")},
        }
        for run in runs
    ]


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--cases", "source", type=click.Path(exists=True, file_okay=False, path_type=Path), help=cases.__doc__
)
@click.option("--out", type=click.Path(path_type=Path), default=ROOT / "outputs/gpu", metavar="DIR")
@click.option("--seconds", default=SECONDS, show_default=True, help="The time limit of each part.")
def main(parts, source, out, seconds):
    work, failed = out.resolve() / "parts", False
    for part in parts or PARTS:
        shutil.rmtree(folder := work / part, ignore_errors=True)
        folder.mkdir(parents=True)
        found = globals()[part](folder, time.monotonic() + seconds, source)
        write_json(folder / f"{part}.json", date=str(date.today()), hardware=gpu(), checks=found)
        shutil.make_archive(out / "gpu", "gztar", work)
        # With a GPU, what was skipped is unproven.
        bad = [
            each for each in found if each["result"] == "failed" or (gpu() and each["result"] == "skipped")
        ]
        print(f"{part}: {dict(Counter(each['result'] for each in found))}", *bad, sep="\n  ", flush=True)
        failed |= bool(bad)
    print(f"{gpu().get('gpu', 'No GPU, so this was a rehearsal')}. The archive: {out / 'gpu.tar.gz'}")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
