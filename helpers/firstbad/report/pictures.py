"""Many runs at a glance: the bug × release grid, and the divergence across releases and parameters."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from firstbad.records import BUG_SHOWED, Run
from firstbad.report.plots import LINES, Plot, draw_errors, label, plain
from firstbad.report.style import COLOURS, GREY, INK, text_colour
from firstbad.report.summary import PHRASES, by_notebook, fix_words

PER_LINE, MOST_TILES, MOST_LINES = 7, 21, 30


def plot_grid(runs: Iterable[Run]) -> Plot:
    """One row for each bug, and one tile for each release that it ran on."""
    rows = {name: _tiles(group) for name, group in by_notebook(runs).items()}
    lines = [
        (name if start == 0 else "", tiles[start : start + PER_LINE])
        for name, tiles in rows.items()
        for start in range(0, len(tiles), PER_LINE)
    ]
    lines, more = lines[:MOST_LINES], " (the first rows)" if len(lines) > MOST_LINES else ""
    width = max(4, *(len(line) for _, line in lines))
    figure = Plot(2.0 + 1.65 * width, 0.7 + 0.95 * len(lines))
    axes = figure.subplots()
    for row, (_, line) in enumerate(lines):
        for column, tile in enumerate(line):
            _draw_tile(axes, column, row, tile)
    axes.set(xlim=(0, width), ylim=(len(lines), 0), xticks=[])
    axes.set_yticks([row + 0.5 for row in range(len(lines))], [plain(name) for name, _ in lines], color=INK)
    axes.tick_params(length=0)
    label(axes, f"What each bug does on each release{more}", "release, oldest first", "")
    axes.spines[:].set_visible(False)
    return figure


def _tiles(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each release. Where there are many, neighbours that agree share a tile."""
    by_release: dict[Any, list[Run]] = {}
    for run in runs:
        by_release.setdefault((run.release, run.stands_in_for, run.hardware.get("gpu")), []).append(run)
    tiles = list(by_release.values())
    if len(tiles) <= MOST_TILES:
        return tiles
    stretches = groupby(tiles, key=lambda tile: {(run.outcome, run.evidence) for run in tile})
    return [[run for tile in stretch for run in tile] for _, stretch in stretches]


def _draw_tile(axes: Axes, column: int, row: int, runs: list[Run]) -> None:
    counts = Counter(run.outcome for run in runs).most_common()
    outcome = counts[0][0]
    fill, ink = (COLOURS[outcome], text_colour(outcome)) if len(counts) == 1 else ("#EEF0F2", INK)
    axes.add_patch(Rectangle((column + 0.02, row + 0.04), 0.96, 0.92, color=fill))
    look: dict[str, Any] = {"ha": "center", "va": "center", "color": ink}
    first, last = runs[0].release, runs[-1].release
    release = first if first == last else f"{first} to {last.removeprefix(runs[-1].package + ' ')}"
    axes.text(
        column + 0.5,
        row + 0.23,
        plain(textwrap.fill(release, 22, max_lines=2, placeholder="…")),
        fontsize=9,
        **look,
    )
    if len(counts) == 1:
        evidence, fixes = (
            {each(run) for run in runs} for each in (lambda run: run.evidence or "", fix_words)
        )
        note = ", ".join(
            filter(None, [*sorted(evidence), "fix FAILED" if "fix FAILED" in fixes else max(fixes)])
        )
        axes.text(column + 0.5, row + 0.54, outcome, fontsize=14, fontweight="bold", **look)
        axes.text(column + 0.5, row + 0.81, plain(note), fontsize=8.5, **look)
        return
    words = textwrap.fill(", ".join(f"{count}\N{NO-BREAK SPACE}{each}" for each, count in counts), 20)
    axes.text(column + 0.5, row + 0.56, words, fontsize=9, fontweight="bold", **look)
    left = column + 0.02
    for each, count in counts:
        axes.add_patch(Rectangle((left, row + 0.8), 0.96 * count / len(runs), 0.16, color=COLOURS[each]))
        left += 0.96 * count / len(runs)


def judged(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.outcome in (*BUG_SHOWED, "clean")]


def _severity(run: Run) -> tuple[bool, float]:
    return run.outcome == "crash", run.error or 0


def _version(run: Run) -> str:
    one = run.versions.get(run.package, run.environment)
    return f"{one} (recorded)" if run.hardware else one


def _spread(items: dict[str, Any]) -> dict[str, Any]:
    """No more lines than can be told apart, from the first to the last."""
    names = list(items)
    picks = {round(at * (len(names) - 1) / (len(LINES) - 1)) for at in range(len(LINES))}
    return {name: items[name] for at, name in enumerate(names) if at in picks}


def plot_divergence(runs: Sequence[Run]) -> Plot:
    """For one notebook: the error on each release, and where along the notebook's own axis it sets in."""
    runs, worst = judged(runs), dict[str, Run]()
    for run in runs:
        worst[_version(run)] = max(worst.get(_version(run), run), run, key=_severity)
    curves = _spread({name: run.curve for name, run in worst.items() if run.curve})
    figure = Plot(10.5 if curves or len(worst) > 8 else 6.5, 3.9)
    panels = figure.subplots(1, 2 if curves else 1, squeeze=False)[0]
    across: dict[str, dict[str, float | None]] = {
        "as reported": {
            name: run.error for name, run in worst.items() if run.error is not None or run.outcome == "crash"
        },
        "with the fix": {name: run.fixed_error for name, run in worst.items() if run.fixed_error is not None},
    }
    draw_errors(panels[0], across, joined=False)
    package = " or ".join(dict.fromkeys(run.package for run in runs))
    title = f"The {'worst ' if len(worst) < len(runs) else ''}error on each release"
    label(panels[0], title, f"{package} release", "largest error against float64")
    if len(worst) > 6:
        every = len(worst) // 9 + 1
        ticks = list(dict.fromkeys(name for curve in across.values() for name in curve))
        panels[0].set_xticks(range(0, len(ticks), every), map(plain, ticks[::every]), fontsize=8)
    if curves:
        draw_errors(panels[1], curves)
        label(
            panels[1], "Where it sets in", next(run.curve_axis for run in runs if run.curve), "largest error"
        )
    return figure


def swept(runs: Sequence[Run]) -> list[str]:
    """The parameters that take several values."""
    names = dict.fromkeys(name for run in runs for name in run.parameters)
    return [x for x in names if len({repr(run.parameters[x]) for run in runs if x in run.parameters}) > 1]


def plot_along(runs: Sequence[Run], name: str) -> Plot:
    """The error at each value of one parameter: one line for each release and setting of the others."""
    runs, others = judged(runs), [each for each in swept(runs) if each != name]
    runs = [run for run in runs if name in run.parameters]
    is_numeric = all(isinstance(run.parameters[name], int | float) for run in runs)

    def lines(apart: list[str]) -> dict[str, dict[str, Run]]:
        found: dict[str, dict[str, Run]] = {}
        for run in runs:
            line = found.setdefault(
                ", ".join([_version(run), *(f"{x}={run.parameters.get(x)}" for x in apart)]), {}
            )
            value = str(run.parameters[name])
            line[value] = max(line.get(value, run), run, key=_severity)
        return found

    is_crowded = len(lines(others)) > len(LINES)
    curves = {
        title: {
            value: line[value].error
            for value in (sorted(line, key=_as_number) if is_numeric else line)
            if line[value].error is not None or line[value].outcome == "crash"
        }
        for title, line in _spread(lines([] if is_crowded else others)).items()
    }
    figure = Plot(7.5, 4.2)
    axes = figure.subplots()
    draw_errors(axes, curves)
    label(
        axes,
        f"The {'worst ' if is_crowded and others else ''}error along {name}",
        name,
        "largest error against float64",
    )
    return figure


def _as_number(text: str) -> float:
    return float({"True": "1", "False": "0"}.get(text, text))


# A bisection as a picture and in words.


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
