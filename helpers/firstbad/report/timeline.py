"""A bisection, in words and as a picture."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from firstbad.records import Run
from firstbad.report.plots import FLOOR, Plot, label, plain
from firstbad.report.style import COLOURS, INK
from firstbad.report.summary import PHRASES

NO_FIGURE = {"crash": "raised", "wrong": "no figure", "clean": "no figure"}


def sentences(found: Mapping[str, Any]) -> list[str]:
    lines = []
    for change in found["changes"]:
        earlier = change["open_from"]
        doubt = f" (or from as early as {earlier}: the releases between cannot tell)" if earlier else ""
        if not change["confirmed"]:
            doubt += " (unconfirmed: the torch before it is from another source)"
        lines.append(f"From {found['package']} {change['version']}{doubt}: {PHRASES[change['outcome']]}.")
    return lines


def plot_timeline(found: Mapping[str, Any], runs: Sequence[Run]) -> Plot:
    """One row for each release that was tried, and one for each stretch between two of those."""
    tried, inferred = found["tried"], found["inferred"]
    rows = [list(same) for _, same in groupby(found["releases"], key=lambda x: x if x in tried else None)]
    errors = {run.versions.get(run.package): run.error for run in runs}  # of two runs, the later counts
    figure = Plot(height=1.1 + 0.3 * len(rows))
    axes = figure.subplots()
    names, finite = [], []
    for at, (first, *rest) in enumerate(rows):
        outcome, error = tried.get(first) or inferred.get(first), errors.get(first)
        names.append(plain(f"{first} to {rest[-1]}" if rest else first))
        if outcome:
            axes.axhspan(
                at - 0.46, at + 0.46, color=COLOURS[outcome], alpha=0.3 if first in tried else 0.1, lw=0
            )
        if first not in tried:
            words = f"{outcome}, inferred" if outcome else "not known"
        elif error is None:
            words = f"{outcome}: {NO_FIGURE.get(outcome, 'cannot tell')}"
        else:
            words = f"{outcome}: {error:.2g}"
            if math.isfinite(error):
                finite.append(error)
                axes.plot(max(error, FLOOR), at, "o", color=COLOURS[outcome], markeredgecolor=INK)
        place: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
        axes.text(1.03, at, words, weight="bold" if first in tried else "normal", **place)
    axes.set_yticks(range(len(rows)), names)
    top = math.ceil(math.log10(max([*finite, 1])))
    axes.set(xscale="log", xlim=(FLOOR / 10, 10.0 ** (top + 1)), ylim=(len(rows) - 0.5, -0.5))
    axes.set_xticks(*(([FLOOR, 10.0**top], ["≤1e-9", f"{10.0**top:g}"]) if finite else ([], [])))
    axes.minorticks_off()
    label(axes, "", "largest error" if finite else "", f"{found['package']} release")
    figure.suptitle("The outcome on each release", fontsize=11, fontweight="bold", color=INK)
    return figure
