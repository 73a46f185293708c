"""Where a diagnosis found the error: by operation, or by decoding step and layer."""

import numpy as np
import pandas as pd

from firstbad.report.plots import Plot, label, plain, plot_heat_maps
from firstbad.report.style import GREY, INK, SKY, VERMILION

MOST_ROWS = 36
LOW, HIGH = 1e-3, 1e7


def around_culprits(table: pd.DataFrame, most: int = MOST_ROWS) -> pd.DataFrame:
    """The rows nearest the first culprit."""
    guilty = np.flatnonzero(table["outcome"].isin(["wrong", "crash"]))
    start = int(np.clip((guilty[0] if len(guilty) else 0) - most // 3, 0, max(len(table) - most, 0)))
    return table.iloc[start : start + most]


def plot_operations(table: pd.DataFrame) -> Plot:
    rows = around_culprits(table)
    figure = Plot(9, 1.7 + 0.27 * len(rows))
    axes, places = figure.subplots(), np.arange(len(rows))
    for column, colour, shift in (("made", VERMILION, -0.19), ("inherited", SKY, 0.19)):
        heights = rows[column].clip(LOW * 1.3, HIGH) - LOW
        axes.barh(places + shift, heights.fillna(0), 0.38, left=LOW, color=colour, label=f"error {column}")
    axes.axvline(1, color=INK, linestyle="--", linewidth=1, label="the most that rounding explains")
    names = [
        f"{module if isinstance(module, str) else ''}  {op}".strip()
        for module, op in zip(rows["module"], rows["operation"], strict=True)
    ]
    axes.set_yticks(
        places, [plain(name if len(name) <= 56 else f"…{name[-55:]}") for name in names], fontsize=9
    )
    for place, tick, outcome in zip(places, axes.get_yticklabels(), rows["outcome"], strict=True):
        if outcome in ("wrong", "crash"):
            tick.set_fontweight("bold")
            axes.axhspan(place - 0.5, place + 0.5, color=GREY, alpha=0.15, linewidth=0, zorder=0)
        if outcome == "crash":
            axes.text(3, int(place), "crashes", va="center", fontsize=9, fontweight="bold")
    axes.set(xscale="log", xlim=(LOW, HIGH), ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.set_xticks([1e-2, 1, 1e2, 1e4, 1e6], ["0.01", "1", "100", "10,000", "1,000,000"])
    axes.minorticks_off()
    part = f" ({len(rows)} of {len(table)} rows)" if len(rows) < len(table) else ""
    label(
        axes,
        f"Where the error is made{part}",
        "error, in multiples of what rounding explains",
        "in order of execution" * (len(rows) > 5),
    )
    figure.legend(loc="outside lower right", frameon=False, fontsize=9, ncols=3)
    return figure


def plot_steps(table: pd.DataFrame) -> Plot:
    errors = table.pivot_table("excess", "layer", "step", aggfunc="max", sort=False)
    errors = errors.reindex(columns=range(table["step"].max() + 1))
    scale = "× what rounding explains"
    title = "The error against a pass with no cache"
    return plot_heat_maps({title: errors}, "decoding step (0 is the prompt)", "layer", (1e-2, 1e4), scale)
