"""The bug × release grid, as tiles: a table of links in a page, or a picture in a notebook."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from firstbad.records import Outcome, Run
from firstbad.report.plots import Plot, label, plain
from firstbad.report.style import COLOURS, INK, text_colour
from firstbad.report.summary import by_notebook, subject

PER_LINE, MOST_TILES, MOST_LINES = 7, 21, 30


@dataclass(frozen=True)
class Tile:
    runs: list[Run]

    @property
    def name(self) -> str:
        first, last = subject(self.runs[0]), subject(self.runs[-1])
        return first if first == last else f"{first} to {last.removeprefix(self.runs[-1].package + ' ')}"

    @property
    def counts(self) -> list[tuple[Outcome, int]]:
        return Counter(run.outcome for run in self.runs).most_common()

    @property
    def outcomes(self) -> str:
        if len(self.counts) == 1:
            return self.counts[0][0]
        return ", ".join(f"{count}\N{NO-BREAK SPACE}{outcome}" for outcome, count in self.counts)

    @property
    def colours(self) -> tuple[str, str]:
        """Its ground and its text. Runs that disagree have no colour."""
        outcome = self.counts[0][0] if len(self.counts) == 1 else "skipped"
        return COLOURS[outcome], text_colour(outcome)

    @property
    def note(self) -> str:
        """What it rests on, and what is known of the fix."""
        evidence = sorted({run.evidence for run in self.runs if run.evidence})
        proofs = {run.fix_verified for run in self.runs} - {None}
        if not proofs:
            return ", ".join(evidence)
        if False in proofs:
            return ", ".join([*evidence, "fix NOT verified"])
        return (
            "stand-in, and fix verified on it only"
            if "stand-in" in evidence
            else ", ".join([*evidence, "fix verified"])
        )

    @property
    def page(self) -> str | None:
        """Only a tile of one run has a page of its own."""
        return self.runs[0].page if len(self.runs) == 1 else None


def tiles(runs: Sequence[Run]) -> list[Tile]:
    """One notebook's runs, by release. Where there are many, neighbours that agree share a tile."""
    by_release: dict[Any, list[Run]] = {}
    for run in runs:
        by_release.setdefault((subject(run), run.stands_in_for, run.hardware.get("gpu")), []).append(run)
    if len(by_release) <= MOST_TILES:
        return list(map(Tile, by_release.values()))
    stretches = groupby(by_release.values(), key=lambda same: {(run.outcome, run.evidence) for run in same})
    return [Tile([run for same in stretch for run in same]) for _, stretch in stretches]


def plot_grid(runs: Iterable[Run]) -> Plot:
    """One row for each bug, and one tile for each release that it ran on."""
    rows = {name: tiles(group) for name, group in by_notebook(runs).items()}
    lines = [
        (name if start == 0 else "", row[start : start + PER_LINE])
        for name, row in rows.items()
        for start in range(0, len(row), PER_LINE)
    ]
    lines, more = lines[:MOST_LINES], " (in part)" if len(lines) > MOST_LINES else ""
    width = max(4, *(len(line) for _, line in lines))
    figure = Plot(2.0 + 1.65 * width, 0.7 + 1.05 * len(lines))
    axes = figure.subplots()
    for row, (_, line) in enumerate(lines):
        for column, tile in enumerate(line):
            _draw(axes, column, row, tile)
    axes.set(xlim=(0, width), ylim=(len(lines), 0), xticks=[])
    axes.set_yticks([row + 0.5 for row in range(len(lines))], [plain(name) for name, _ in lines], color=INK)
    axes.tick_params(length=0)
    label(axes, f"What each bug does on each release{more}", "release, oldest first", "")
    axes.spines[:].set_visible(False)
    return figure


def _draw(axes: Axes, column: int, row: int, tile: Tile) -> None:
    ground, ink = tile.colours
    axes.add_patch(Rectangle((column + 0.02, row + 0.04), 0.96, 0.92, color=ground))
    for down, text, size, weight in (
        (0.22, tile.name, 7.5, "normal"),
        (0.51, tile.outcomes, 14 if len(tile.counts) == 1 else 8, "bold"),
        (0.79, tile.note, 8, "normal"),
    ):
        lines = plain(textwrap.fill(text, 28, max_lines=2, placeholder="…"))
        axes.text(
            column + 0.5, row + down, lines, ha="center", va="center", color=ink, size=size, weight=weight
        )
