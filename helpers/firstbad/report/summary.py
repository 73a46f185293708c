"""Many runs at a glance: a DataFrame, the bug × release grid, and the divergence across releases."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.patches import Rectangle
from packaging.version import InvalidVersion, Version

from firstbad import workbook
from firstbad.errors import SetupError
from firstbad.records import BUG_SHOWED, Run, read_results
from firstbad.report.notebooks import read_notebook, run_of
from firstbad.report.plots import Plot, draw_errors, label, plain
from firstbad.report.style import COLOURS, INK, Table, text_colour

PHRASES = {
    "wrong": "silently wrong",
    "crash": "crashes",
    "clean": "right",
    "other": "stopped by a different failure",
    "skipped": "skipped",
    "error": "no result",
}


def load_runs(*sources: str | Path) -> list[Run]:
    """Runs from report folders, results.json files and executed notebooks. By default, the newest report."""
    runs = []
    for source in map(Path, sources or [_newest_results()]):
        if source.suffix == ".ipynb":
            notebook = read_notebook(source)
            origin = notebook.metadata.get("papermill", {}).get("input_path") or source
            runs.append(
                replace(run_of(notebook, source), notebook=Path(origin).stem, environment=source.stem)
            )
        else:
            runs += read_results(source / "results.json" if source.is_dir() else source)
    return runs


def _newest_results() -> Path:
    folders = {workbook.outputs(), workbook.root() / "outputs"}
    found = [path for folder in folders for path in folder.glob("*/results.json")]
    if not found:
        raise SetupError("There is no report in outputs/ yet. Run `make report`, or name a report's folder.")
    return max(found, key=lambda path: path.stat().st_mtime)


def _release_order(run: Run) -> tuple[bool, str, Version]:
    try:
        return False, run.package, Version(run.versions.get(run.package, ""))
    except InvalidVersion:
        return True, "", Version("0")


def by_notebook(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Each notebook's runs, oldest release first."""
    grouped: dict[str, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.notebook, []).append(run)
    return {name: sorted(group, key=_release_order) for name, group in grouped.items()}


def runs_table(runs: Iterable[Run]) -> pd.DataFrame:
    columns = [
        "notebook",
        "release",
        "outcome",
        "evidence",
        "error",
        "fixed_error",
        "fix_verified",
        "environment",
    ]
    ordered = [run for group in by_notebook(runs).values() for run in group]
    return Table([[getattr(run, column) for column in columns] for run in ordered], columns=columns)


def finding(runs: Sequence[Run]) -> str:
    """One notebook's runs in words. Only the releases that ran are named: those between them may differ."""
    by_basis: dict[str, list[Run]] = {}
    for run in runs:
        recorded = run.hardware and f"recorded on {run.hardware.get('gpu')}: "
        basis = recorded or (run.stands_in_for and f"with a stand-in for {run.stands_in_for}: ")
        by_basis.setdefault(str(basis), []).append(run)
    sentences = [
        basis + _stretches((run.outcome, run.release) for run in group) for basis, group in by_basis.items()
    ]
    if parts := [(run.real_part["outcome"], run.real_part["release"]) for run in runs if run.real_part]:
        sentences.append(f"the real part: {_stretches(parts)}")
    showed = [run for run in runs if run.outcome in BUG_SHOWED]
    if showed:
        verified = sum(bool(run.fix_verified) for run in showed)
        sentences.append(f"the fix is verified in {verified} of the {len(showed)} runs that showed the bug")
    return " ".join(f"{each[0].upper()}{each[1:]}." for each in sentences)


def _stretches(results: Iterable[tuple[str, str]]) -> str:
    clauses = []
    for outcome, stretch in groupby(results, key=lambda result: result[0]):
        first, *rest = dict.fromkeys(release for _, release in stretch)
        names = [first, *(name.removeprefix(first.split()[0] + " ") for name in rest)]
        listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        clauses.append(f"{PHRASES[outcome]} on {listed}")
    return "; ".join(clauses)


def fix_words(run: Run) -> str:
    return {True: "fix verified", False: "fix FAILED", None: ""}[run.fix_verified]


def plot_grid(runs: Iterable[Run]) -> Plot:
    """One row for each bug, and one tile for each release that it ran on."""
    rows, per_line = by_notebook(runs), 7
    lines = [
        (name if start == 0 else "", group[start : start + per_line])
        for name, group in rows.items()
        for start in range(0, len(group), per_line)
    ]
    width = max(4, *(len(line) for _, line in lines))
    figure = Plot(2.0 + 1.65 * width, 0.7 + 0.95 * len(lines))
    axes = figure.subplots()
    for row, (_, line) in enumerate(lines):
        for column, run in enumerate(line):
            axes.add_patch(Rectangle((column + 0.02, row + 0.04), 0.96, 0.92, color=COLOURS[run.outcome]))
            note = ", ".join(filter(None, [run.evidence, fix_words(run)]))
            release = textwrap.fill(run.release, 22, max_lines=2, placeholder="…")
            look: dict[str, Any] = {"ha": "center", "va": "center", "color": text_colour(run.outcome)}
            axes.text(column + 0.5, row + 0.23, plain(release), fontsize=9, **look)
            axes.text(column + 0.5, row + 0.54, run.outcome, fontsize=14, fontweight="bold", **look)
            axes.text(column + 0.5, row + 0.81, plain(note), fontsize=8.5, **look)
    axes.set(xlim=(0, width), ylim=(len(lines), 0), xticks=[])
    axes.set_yticks([row + 0.5 for row in range(len(lines))], [plain(name) for name, _ in lines], color=INK)
    axes.tick_params(length=0)
    label(axes, "What each bug does on each release", "release, oldest first", "")
    axes.spines[:].set_visible(False)
    return figure


def plot_divergence(runs: Sequence[Run]) -> Plot:
    """For one notebook: the error on each release, and where along the notebook's own axis it sets in."""
    judged = [run for run in runs if run.outcome in (*BUG_SHOWED, "clean")]
    names = [run.versions.get(run.package, run.environment) for run in judged]
    names = [
        name if names.count(name) == 1 else f"{name} #{names[: index + 1].count(name)}"
        for index, name in enumerate(names)
    ]
    named = dict(zip(names, judged, strict=True))
    curves = {name: run.curve for name, run in named.items() if run.curve}
    figure = Plot(10.5 if curves else 6.5, 3.9)
    panels = figure.subplots(1, 1 + bool(curves), squeeze=False)[0]
    across: dict[str, dict[str, float | None]] = {
        "as reported": {name: run.error for name, run in named.items()},
        "with the fix": {name: run.fixed_error for name, run in named.items() if run.fixed_error is not None},
    }
    draw_errors(panels[0], across, joined=False)
    package = judged[0].package if judged else ""
    label(panels[0], "The error on each release", f"{package} release", "largest error against float64")
    if len(names) > 6:
        panels[0].tick_params(axis="x", labelsize=8)
    if curves:
        axis = next(run.curve_axis for run in judged if run.curve)
        draw_errors(panels[1], curves)
        label(panels[1], "Where it sets in", axis, "largest error")
    return figure
