"""The benchmark's ratios, against their goals."""

from collections.abc import Sequence

from firstbad.report.plots import LINES, Plot, label
from firstbad.report.style import GREY, INK

Point = tuple[
    str, str, float, float, bool
]  # work, model, ratio, goal, and whether the ratio is a lower bound


def draw(points: Sequence[Point]) -> Plot:
    goals = {work: goal for work, _, _, goal, _ in points}
    works = list(goals)
    figure = Plot(9, 1.8 + 0.33 * len(works))
    axes = figure.subplots()
    axes.axvline(1, color=GREY, linewidth=1)
    axes.plot(
        goals.values(), range(len(works)), "|", color=INK, markersize=16, markeredgewidth=2, label="goal"
    )
    for at, model in enumerate(dict.fromkeys(model for _, model, *_ in points)):
        colour = LINES[at][0]
        axes.plot([], "o", color=colour, label=model or "notebooks")
        for work, _, ratio, _, is_bound in (point for point in points if point[1] == model):
            axes.plot(ratio, works.index(work) + 0.15 * (at % 3 - 1), ">" if is_bound else "o", color=colour)
    axes.plot([], ">", color=GREY, label="at least: the peer was stopped")
    axes.set(xscale="log", xlim=(1 / 25, 100), ylim=(max(len(works), 1) - 0.5, -0.5))
    axes.set_xticks([0.1, 1 / 3, 1, 3, 10, 30], ["1/10", "1/3", "1", "3", "10", "30"])
    axes.set_yticks(range(len(works)), works, fontsize=9)
    axes.minorticks_off()
    axes.grid(axis="y", color="#eef0f2")
    label(axes, "How many times sooner firstbad answers", "the other's time over firstbad's", "work")
    figure.legend(loc="outside lower center", frameon=False, fontsize=9, ncols=6)
    return figure
