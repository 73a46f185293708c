"""`make bench`: firstbad beside its peers, on the same faults. docs/performance.md has the method."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from chart import draw
from contenders import CONTENDERS, NNCF
from filelock import FileLock, Timeout
from measure import measure
from subjects import PRETRAINED, SUBJECTS

ROOT = Path(__file__).parents[1]
MODEL_FILE = """import subjects
def healthy(): return subjects.healthy({0!r})
def inductor(): return subjects.faulty({0!r}, "inductor")
def training(): return subjects.faulty({0!r}, "training")
def onnxruntime(): return subjects.faulty({0!r}, "onnxruntime")
"""
Results = dict[str, dict[str, Any]]  # by "contender on subject"


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    beside: str | None
    subjects: tuple[str, ...] = tuple(PRETRAINED)
    goal: float | None = None  # how many times sooner than the other


GROWING = ("llama", "llama-deep", "llama-long")
ROWS = [
    Row("culprit in an ONNX file", "file: culprit", "file: Polygraphy run", goal=4),
    Row("minimal ONNX repro", "file: repro", "file: Polygraphy reduce", goal=10),
    Row("culprit in an export", "export: culprit", "export: verify_onnx_program", goal=10),
    Row("minimal Inductor repro", "inductor: repro", "inductor: minifier", goal=5),
    *(
        Row(f"culprit, {x}", f"{x}: culprit", f"{x}: plain", goal=1 / 3)
        for x in ("file", "export", "inductor")
    ),
    *(
        Row(f"healthy, {x}", f"{x}: healthy", f"{x}: plain", goal=1 / 2)
        for x in ("file", "export", "inductor")
    ),
    Row("an int8 file within a budget", "int8: mend", "int8: NNCF", ("resnet-18", "MiniLM"), goal=3),
    Row("culprit, gradients", "training: culprit", "training: plain", goal=1 / 2),
    *(Row(f"growth, {x}", f"{x}: culprit", f"{x}: plain", GROWING) for x in ("export", "inductor")),
    Row("a billion parameters", "inductor: culprit", "inductor: plain", ("llama-1B",)),
    Row("a sweep of four notebooks", "sweep: firstbad run", "sweep: papermill", ("",), goal=1.5),
    Row("start, --help", "start: --help", None, ("",)),
    Row("start, envs", "start: envs", None, ("",)),
]


def prepare(subject: str, folder: Path) -> None:
    """Downloads and the two .onnx files are what every tool starts from, so they are not timed."""
    folder.mkdir()
    (folder / "model.py").write_text(MODEL_FILE.format(subject), encoding="utf-8")
    if subject and SUBJECTS[subject].source:
        code = f"import pathlib, subjects; subjects.write_onnx({subject!r}, pathlib.Path({str(folder)!r}))"
        subprocess.run(
            [sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, capture_output=True
        )


def time_it(name: str, subject: str, folder: Path, runs: int, enough: float, limit: float) -> dict[str, Any]:
    contender, taken, right = CONTENDERS[name], [], True
    while right and len(taken) < runs and sum(each.seconds for each in taken) < enough:
        shutil.rmtree(folder / "out", ignore_errors=True)
        taken.append(last := measure(contender.command, folder, limit))
        try:
            right = last.stopped or contender.is_right(subject, folder, last.output)
        except OSError:
            right = False
    if not right:
        click.echo(last.output[-2000:], err=True)
    seconds, gigabytes = [round(each.seconds, 2) for each in taken], max(each.gigabytes for each in taken)
    remark = contender.remark(folder) if right and not last.stopped else ""
    found = {"stopped": last.stopped, "right": right, "remark": remark}
    return {"seconds": seconds, "gigabytes": round(gigabytes, 2), **found}


def cell(result: dict[str, Any]) -> str:
    seconds = result["seconds"]
    if not result["right"]:
        return f"no right answer ({seconds[-1]:.0f} s)"
    spread = f" ({min(seconds):.3g}–{max(seconds):.3g})" * (len(seconds) > 1)
    time = f"{'> ' * result['stopped']}{statistics.median(seconds):.3g} s{spread}"
    return ", ".join(filter(None, [time, f"{result['gigabytes']:.1f} GB", result.get("remark")]))


def sooner(ours: dict[str, Any], theirs: dict[str, Any] | None) -> float | None:
    if not (theirs and ours["right"] and theirs["right"]) or ours["stopped"]:
        return None
    return statistics.median(theirs["seconds"]) / statistics.median(ours["seconds"])


def publish(results: Results, out: Path) -> None:
    lines = ["| work | model | firstbad | beside | its cost | ratio |", "|---|---|---|---|---|---|"]
    points = []
    for row in ROWS:
        for subject in row.subjects:
            ours, theirs = (results.get(f"{name} on {subject}") for name in (row.ours, row.beside))
            if not ours:
                continue
            ratio, is_bound = sooner(ours, theirs), bool(theirs and theirs["stopped"])
            words = "" if not ratio else f"{ratio:.1f}x sooner" if ratio >= 1 else f"{1 / ratio:.1f}x as long"
            peer = (row.beside or "").partition(": ")[2]
            cells = [
                row.work,
                subject,
                cell(ours),
                peer,
                cell(theirs) if theirs else "",
                "> " * is_bound + words,
            ]
            lines.append(f"| {' | '.join(cells)} |")
            points += [(f"{row.work}, beside {peer}", subject, ratio, row.goal, is_bound)] * bool(
                ratio and row.goal
            )
    (out / "results.json").write_text(json.dumps(results, indent=1), encoding="utf-8")
    (out / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (out / "performance.png").write_bytes(draw(points).png())


@click.command()
@click.argument("words", nargs=-1)
@click.option("--runs", default=3, show_default=True, help="Of each command.")
@click.option(
    "--enough", default=40.0, show_default=True, help="Seconds after which a command is not repeated."
)
@click.option("--limit", default=420.0, show_default=True, help="Seconds after which a command is stopped.")
@click.option("--model", "models", multiple=True, help="Only this model. Repeatable.")
def main(words: tuple[str, ...], models: tuple[str, ...], runs: int, enough: float, limit: float) -> None:
    """Time the rows whose work has any of the WORDS, or all of them. The others keep their last figures."""
    rows = [row for row in ROWS if not words or any(word in row.work for word in words)]
    (out := ROOT / "outputs/bench").mkdir(parents=True, exist_ok=True)
    try:
        click.get_current_context().with_resource(FileLock(out / "lock", timeout=0))
    except Timeout:
        raise click.ClickException("Another benchmark is running, and each would slow the other.") from None
    os.environ["WORKBOOK"] = str(ROOT)
    stored = out / "results.json"
    results: Results = json.loads(stored.read_bytes()) if stored.exists() else {}
    for subject in models or dict.fromkeys(subject for row in rows for subject in row.subjects):
        with tempfile.TemporaryDirectory() as scratch:
            prepare(subject, folder := Path(scratch, "subject"))
            names = [
                name for row in rows if subject in row.subjects for name in (row.ours, row.beside) if name
            ]
            if "int8: mend" in names:
                measure(f"{NNCF} quantise", folder, limit)
            for name in dict.fromkeys(names):
                key = f"{name} on {subject}"
                results[key] = time_it(name, subject, folder, runs, enough, limit)
                click.echo(f"{key}: {cell(results[key])}")
                publish(results, out)
    click.echo(f"\n{(out / 'table.md').read_text(encoding='utf-8')}\nThe chart and the table are in {out}")


if __name__ == "__main__":
    main()
