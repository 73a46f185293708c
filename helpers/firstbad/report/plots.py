"""Plots of where an error sets in. Each returns a figure that shows itself in a notebook."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from firstbad.report.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, SKY, VERMILION, around_culprits

WIDTH = 5.2  # inches: a plot that is no wider can be read on a phone
NOTEBOOK_DPI = 110
FLOOR = 1e-9  # a log axis has no zero, so exact agreement is drawn here
LINES = [(VERMILION, "o"), (BLUE, "s"), (GREEN, "^"), (PURPLE, "D"), (ORANGE, "v"), (SKY, "P"), (GREY, "*")]


class Plot(Figure):
    """A figure that pyplot does not track, so it shows once and is then freed."""

    def __init__(self, width: float = WIDTH, height: float = 3.4) -> None:
        super().__init__(figsize=(width, height), layout="constrained", facecolor="white")

    def png(self, dpi: int = NOTEBOOK_DPI) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=dpi)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def plain(text: Any) -> str:
    """Keep matplotlib from reading dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(plain(textwrap.fill(title, 44)), loc="left", fontsize=11, fontweight="bold", color=INK)
    axes.set(xlabel=plain(x), ylabel=plain(y))
    axes.spines[["top", "right"]].set_visible(False)


def legend(axes: Axes) -> None:
    """Under the plot, in as many columns as fit."""
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    axes.figure.legend(loc="outside lower center", frameon=False, ncols=max(1, 64 // (longest + 8)))


def draw_errors(axes: Axes, curves: Mapping[str, Mapping[Any, float | None]], joined: bool = True) -> None:
    """One line for each curve, on a log axis. None is a run that raised; it is marked above the numbers."""
    ticks = list(dict.fromkeys(x for curve in curves.values() for x in curve))
    finite = [y for curve in curves.values() for y in curve.values() if y is not None and math.isfinite(y)]
    top = math.ceil(math.log10(max([*finite, 1.0])))
    bottom = round(math.log10(FLOOR))
    gap = (top - bottom) / 8
    heights = {"raised": 10 ** (top + gap), "NaN, inf": 10 ** (top + 2 * gap)}
    used = set()
    for index, (name, curve) in enumerate(curves.items()):
        colour, marker = LINES[index % len(LINES)]
        xs = np.array([ticks.index(x) for x in curve], dtype=float)
        ys = np.array([np.nan if y is None else y if math.isfinite(y) else np.inf for y in curve.values()])
        line = np.where(np.isfinite(ys), np.maximum(ys, FLOOR), np.nan)
        style = "-" if joined else "none"
        size = max(9 - 3.5 * index, 4.5)  # curves that coincide all stay visible
        axes.plot(xs, line, marker=marker, linestyle=style, color=colour, markersize=size, label=plain(name))
        for kind, picked in (("raised", np.isnan(ys)), ("NaN, inf", np.isinf(ys))):
            if picked.any():
                used.add(kind)
                beside = xs[picked] + 0.1 * (index - (len(curves) - 1) / 2) * joined
                axes.plot(beside, [heights[kind]] * picked.sum(), "X", color=colour, markersize=9)
    axes.set_yscale("log")
    powers = range(bottom, top + 1, max(2, (top - bottom) // 5))
    marks = {10.0**power: "≤1e-9" if power == bottom else f"1e{power}" if power else "1" for power in powers}
    marks |= {heights[kind]: kind for kind in used}
    axes.set_yticks(list(marks), list(marks.values()))
    axes.minorticks_off()
    axes.set_ylim(FLOOR / 3, max([10.0**top, *(heights[kind] for kind in used)]) * 4)
    every = math.ceil(len(ticks) / 12) or 1
    names = [plain(tick) for tick in ticks[::every]]
    widest = max((len(line) for name in names for line in name.splitlines()), default=0)
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if (widest + 1) * len(names) > 50 else {}
    axes.set_xticks(range(0, len(ticks), every), names, **slant)
    axes.set_xlim(-0.5, max(len(ticks), 1) - 0.5)
    axes.grid(axis="y", color="#e6e8eb")
    if curves:
        legend(axes)


def plot_errors(curves: Mapping[str, Mapping[Any, float | None]], title: str, x: str) -> Plot:
    """The error along `x`, for each named curve."""
    figure = Plot(height=3.8)
    axes = figure.subplots()
    draw_errors(axes, curves)
    label(axes, title, x, "largest error against float64")
    return figure


def plot_heat_maps(
    frames: Mapping[str, pd.DataFrame],
    x: str,
    y: str,
    limits: tuple[float, float] = (1e-7, 10),
    scale: str = "largest error",
) -> Plot:
    """One titled map of errors for each frame, on one scale. A missing value was never computed."""
    rows = max(len(frame) for frame in frames.values())
    figure = Plot(8.5 if len(frames) > 1 else WIDTH, max(min(1.5 + 0.36 * rows, 9), 3.4))
    panels: Sequence[Axes] = list(figure.subplots(1, len(frames), sharey=True, squeeze=False)[0])
    colours = colormaps["cividis"].with_extremes(bad="#EEF0F2")
    for axes, (title, frame) in zip(panels, frames.items(), strict=True):
        values = frame.to_numpy(dtype=float).clip(*limits)
        image = axes.imshow(values, cmap=colours, norm=LogNorm(*limits), aspect="auto")
        for row, column in np.argwhere(np.isnan(values)).tolist():
            axes.text(column, row, "×", ha="center", va="center", color=GREY)
        every = math.ceil(frame.shape[1] / 10)
        axes.set_xticks(range(0, frame.shape[1], every), [plain(name) for name in frame.columns[::every]])
        axes.set_yticks(range(len(frame)), [plain(name) for name in frame.index])
        unreached = "  (× not reached)" if np.isnan(values).any() else ""
        label(axes, title, x + unreached, y if axes is panels[0] else "")
    figure.colorbar(image, ax=panels, label=scale)
    return figure


def plot_series(
    lines: Mapping[str, Any], title: str, x: str, y: str, points: Mapping[str, Any] | None = None
) -> Plot:
    """Lines, and measured points over them, on linear axes. Each is a sequence or a pandas Series."""
    figure = Plot(height=3.8)
    axes = figure.subplots()
    for (name, values), (colour, _), dashes in zip(
        lines.items(), cycle(LINES), cycle(["-", "--", ":", "-."])
    ):
        axes.plot(values, color=colour, linestyle=dashes, label=plain(name))
    for name, values in (points or {}).items():
        axes.plot(values, "o", color=INK, markersize=4, label=plain(name))
    label(axes, title, x, y)
    if len(axes.lines) > 1:
        legend(axes)
    return figure


# Where a diagnosis found the error: by operation, or by decoding step and layer.

MOST_ROWS = 24
LOW, HIGH = 1e-3, 1e7


def _row_name(module: Any, operation: str) -> str:
    """The end of a module's name tells most, and the start of a list of operations."""
    module = module if isinstance(module, str) else ""
    first = module if len(module) <= 26 else f"…{module[-25:]}"
    second = operation if len(operation) <= 26 else f"{operation[:25]}…"
    return plain(f"{first}\n{second}".strip())


def plot_operations(table: pd.DataFrame) -> Plot:
    rows = around_culprits(table, MOST_ROWS)
    figure = Plot(height=1.7 + 0.38 * len(rows))
    axes, places = figure.subplots(), np.arange(len(rows))
    for column, colour, shift in (("made", VERMILION, -0.19), ("inherited", SKY, 0.19)):
        heights = rows[column].clip(LOW * 1.3, HIGH) - LOW
        axes.barh(places + shift, heights.fillna(0), 0.38, left=LOW, color=colour, label=f"error {column}")
    axes.axvline(1, color=INK, linestyle="--", linewidth=1, label="rounding's limit")
    axes.set_yticks(places, list(map(_row_name, rows["module"], rows["operation"])), fontsize=9.5)
    for place, tick, outcome in zip(places, axes.get_yticklabels(), rows["outcome"], strict=True):
        if outcome in ("wrong", "crash"):
            tick.set_fontweight("bold")
            axes.axhspan(place - 0.5, place + 0.5, color=GREY, alpha=0.15, linewidth=0, zorder=0)
        if outcome == "crash":
            axes.text(3, int(place), "crashes", va="center", fontsize=9, fontweight="bold")
    axes.set(xscale="log", xlim=(LOW, HIGH), ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.set_xticks([1e-2, 1, 1e2, 1e4, 1e6], ["0.01", "1", "100", "1e4", "1e6"])
    axes.minorticks_off()
    part = f" ({len(rows)} of {len(table)} rows)" if len(rows) < len(table) else ""
    label(axes, "", "× what rounding explains", "in order of execution" * (len(rows) > 5))
    figure.suptitle(f"Where the error is made{part}", fontsize=11, fontweight="bold", color=INK)
    legend(axes)
    return figure


def plot_steps(table: pd.DataFrame) -> Plot:
    errors = table.pivot_table("excess", "layer", "step", aggfunc="max", sort=False)
    errors = errors.reindex(columns=range(table["step"].max() + 1))
    scale = "× what rounding explains"
    title = "The error of cached decoding"
    return plot_heat_maps({title: errors}, "decoding step (0 is the prompt)", "layer", (1e-2, 1e4), scale)
