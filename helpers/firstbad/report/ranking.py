"""The plot of a lossy file: what each layer costs at the outputs."""

from collections import Counter

import numpy as np
import pandas as pd

from firstbad.report.plots import Plot, label, legend, plain
from firstbad.report.style import BLUE, INK, VERMILION

MOST_BARS, LONGEST_NAME = 15, 26


def plot_costs(table: pd.DataFrame, budget: float | None) -> Plot:
    rows = table.head(MOST_BARS).reset_index(drop=True)
    finite = rows["cost"][np.isfinite(rows["cost"])]
    longest = max([*finite, budget or 0]) or 1
    widths = rows["cost"].clip(upper=longest)
    figure = Plot(height=1.9 + 0.24 * len(rows))
    axes = figure.subplots()
    for is_kept, colour, name in ((True, VERMILION, "put back in float"), (False, BLUE, "left as it is")):
        if (picked := rows["in float"] == is_kept).any():
            bars = axes.barh(rows.index[picked], widths[picked], color=colour, label=name)
            figures = [
                f"{float(f'{x:.2g}') * 100:g}%" if x < np.inf else "NaN, inf" for x in rows["cost"][picked]
            ]
            axes.bar_label(bars, figures, padding=3, fontsize=9, bbox={"fc": "white", "lw": 0, "pad": 1})
    if budget:
        axes.axvline(budget, color=INK, linestyle=":", label="the budget for all")
    names = _shortened(
        [next(filter(None, x)) for x in rows[["module", "node", "operation"]].fillna("").to_numpy()]
    )
    axes.set_yticks(rows.index, names, fontsize=9)
    axes.set(xlim=(0, longest * 1.25), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    axes.locator_params(axis="x", nbins=4)
    title = (
        f"The {len(rows)} costliest of {len(table)} layers"
        if len(table) > len(rows)
        else "What each layer costs"
    )
    label(axes, title, "error at the outputs, from it alone", "")
    if budget or rows["in float"].any():
        legend(axes)
    return figure


def _shortened(names: list[str]) -> list[str]:
    """A long one loses the words that most of the others have too, and keeps its numbers."""
    counts = Counter(word for name in names for word in dict.fromkeys(name.split(".")) if not word.isdigit())
    short = []
    for name in names:
        words = name.split(".")
        for common, _ in counts.most_common():
            if len(".".join(words)) > LONGEST_NAME and sum(not x.isdigit() and x != common for x in words):
                words = [word for word in words if word != common]
        kept = ".".join(words)[-LONGEST_NAME:]
        short.append(plain(kept if kept == name else f"…{kept}"))
    return short
