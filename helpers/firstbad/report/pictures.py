"""Many runs at a glance: the error across releases and parameters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from firstbad.records import BUG_SHOWED, Run
from firstbad.report.grid import plot_grid as plot_grid
from firstbad.report.plots import LINES, WIDTH, Plot, draw_errors, label


def judged(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.outcome in (*BUG_SHOWED, "clean")]


def _severity(run: Run) -> tuple[bool, float]:
    return run.outcome == "crash", run.error or 0


def _version(run: Run) -> str:
    one = (
        "stand-in"
        if run.stands_in_for and not run.package
        else run.versions.get(run.package, run.environment)
    )
    return f"{one} (recorded)" if run.hardware else one


def _can_be_drawn(run: Run) -> bool:
    """A missing figure is drawn as "raised", which only a crash did."""
    return run.error is not None or run.outcome == "crash"


def _spread(items: dict[str, Any]) -> dict[str, Any]:
    """No more lines than can be told apart, from the first to the last."""
    names = list(items)
    picks = {round(at * (len(names) - 1) / (len(LINES) - 1)) for at in range(len(LINES))}
    return {name: items[name] for at, name in enumerate(names) if at in picks}


def _worst(runs: Sequence[Run]) -> dict[str, Run]:
    worst: dict[str, Run] = {}
    for run in judged(runs):
        worst[_version(run)] = max(worst.get(_version(run), run), run, key=_severity)
    return worst


def _draw_releases(axes: Axes, runs: Sequence[Run]) -> None:
    worst = _worst(runs)
    across: dict[str, dict[str, float | None]] = {
        "as reported": {name: run.error for name, run in worst.items() if _can_be_drawn(run)},
        "with the fix": {name: run.fixed_error for name, run in worst.items() if run.fixed_error is not None},
    }
    draw_errors(axes, {name: errors for name, errors in across.items() if errors}, joined=False)
    package = " or ".join(dict.fromkeys(run.package for run in worst.values() if run.package))
    title = f"The {'worst ' if len(worst) < len(judged(runs)) else ''}error"
    if package:
        basis = ", with a stand-in" if any(run.stands_in_for for run in worst.values()) else ""
        label(axes, f"{title} on each release{basis}", f"{package} release", "largest error")
    else:
        label(axes, title, "", "largest error")


def _draw_curves(axes: Axes, runs: Sequence[Run]) -> None:
    draw_errors(axes, _spread({name: run.curve for name, run in _worst(runs).items() if run.curve}))
    label(axes, "Where it sets in", next(run.curve_axis for run in runs if run.curve), "largest error")


def _panels(runs: Sequence[Run]) -> list[Callable[[Axes, Sequence[Run]], None]]:
    return [_draw_releases, _draw_curves] if any(x.curve for x in _worst(runs).values()) else [_draw_releases]


def plot_divergence(runs: Sequence[Run]) -> Plot:
    """For one notebook: the error on each release, and where along the notebook's own axis it sets in."""
    panels = _panels(runs)
    figure = Plot(WIDTH * len(panels), 3.9)
    for draw, part in zip(panels, figure.subfigures(1, len(panels), squeeze=False)[0], strict=True):
        draw(part.subplots(), runs)
    return figure


def plots_for_a_page(runs: Sequence[Run]) -> Iterator[tuple[Plot, str]]:
    """Each panel alone, so that a narrow page can stack them, with its title."""
    if all(run.error is None and run.fixed_error is None and not run.curve for run in judged(runs)):
        return  # the tiles have said it all
    figures = []
    for draw in _panels(runs):
        figures.append(Plot(height=3.9))
        draw(figures[-1].subplots(), runs)
    figures += [plot_along(runs, name) for name in swept(judged(runs))[:4]]
    yield from ((figure, figure.axes[0].get_title("left")) for figure in figures)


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
            if _can_be_drawn(line[value])
        }
        for title, line in _spread(lines([] if is_crowded else others)).items()
    }
    figure = Plot(height=4.2)
    axes = figure.subplots()
    draw_errors(axes, curves)
    label(
        axes,
        f"The {'worst ' if is_crowded and others else ''}error along {name}",
        name,
        "largest error",
    )
    return figure


def _as_number(text: str) -> float:
    return float({"True": "1", "False": "0"}.get(text, text))
