"""A bisection as a picture and in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.patches import Patch

from firstbad.records import Run
from firstbad.report.plots import Plot, draw_errors, label, plain
from firstbad.report.style import COLOURS, GREY
from firstbad.report.summary import PHRASES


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
    releases, tried, inferred = found["releases"], found["tried"], found["inferred"]
    figure = Plot(10.5, 5.4)
    strip, errors = figure.subplots(2, 1, height_ratios=(1, 3))
    for at, version in enumerate(releases):
        outcome = tried.get(version) or inferred.get(version)
        look = (
            {"color": COLOURS[outcome], "alpha": 1 if version in tried else 0.35}
            if outcome
            else {"fill": False, "edgecolor": GREY}
        )
        strip.bar(at, 1 if version in tried else 0.6, 0.85, **look)
    firsts = [releases.index(change["version"]) for change in found["changes"]]
    names, line = [], 0
    for number, (at, change) in enumerate(zip(firsts, found["changes"], strict=True)):
        is_crowded = number and at - firsts[number - 1] < len(releases) / 7
        line = (line + 1) % 4 if is_crowded else 0
        names.append("\n" * line + plain(f"{change['version']} {change['outcome']}"))
    strip.set_xticks(firsts, names, ha="left", fontsize=9)
    strip.set(xlim=(-0.6, len(releases) - 0.4), yticks=[])
    label(strip, "Each release: tall if it was tried, and pale if it is inferred", "", "")
    strip.spines["left"].set_visible(False)
    handles = [Patch(color=COLOURS[each], label=each) for each in dict.fromkeys(tried.values())]
    strip.legend(
        handles=handles, frameon=False, fontsize=9, ncols=6, loc="lower right", bbox_to_anchor=(1, 1)
    )

    measured = {
        run.versions[run.package]: run.error
        for run in runs
        if run.outcome == "crash" or run.error is not None
    }
    draw_errors(errors, {"as reported": {x: measured[x] for x in releases if x in measured}}, joined=False)
    errors.get_legend().remove()
    errors.tick_params(axis="x", labelsize=8, rotation=45 if len(measured) > 12 else 0)
    label(errors, "The error on each release that was tried", f"{found['package']} release", "largest error")
    return figure
