"""How outcomes look, everywhere. Colour never stands alone: each outcome is also written out."""

from html import escape
from typing import Any

import pandas as pd
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from firstbad.records import BUG_SHOWED, Outcome, Run

# Okabe and Ito's palette, which stays distinct under the common forms of colour blindness.
BLUE, SKY, ORANGE, VERMILION, PURPLE, GREEN = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#CC79A7", "#009E73"
GREY, INK = "#8a8f98", "#1c2026"
COLOURS: dict[Outcome, str] = {
    "wrong": VERMILION,
    "crash": "#F0E442",
    "clean": BLUE,
    "other": "#C9CDD3",
    "skipped": "#EEF0F2",
    "error": INK,
}


def text_colour(outcome: Outcome) -> str:
    return "white" if outcome in ("wrong", "clean", "error") else INK


def badge(outcome: Outcome) -> str:
    look = f"background:{COLOURS[outcome]};color:{text_colour(outcome)}"
    return f'<span style="{look};padding:.1em .55em;border-radius:.3em;font-weight:600">{outcome}</span>'


def banner(outcome: Outcome, text: str) -> str:
    look = f"border-left:4px solid {COLOURS[outcome]};padding:.4em .8em;margin:.3em 0;overflow-wrap:anywhere"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{look}">{badge(outcome)} {escape(text)}</div>'


def highlighted(source: str) -> str:
    look = "color:#222;background-color:#f0f0f0;padding:.7em 1em"  # or a dark theme would show through
    formatter = HtmlFormatter(noclasses=True, style="friendly", prestyles=look)
    return highlight(source, PythonLexer(), formatter)


def fix_sentence(run: Run) -> str:
    if run.fix_verified is None:
        if run.outcome == "clean":
            return "The bug did not show, so no fix is claimed."
        return (
            "No fix is claimed."
            if run.outcome in BUG_SHOWED
            else "This says nothing of the bug, or of a fix."
        )
    if not run.fix_verified:
        return "The fix is NOT verified."
    return "The fix is verified" + (f": error {run.fixed_error:.2g}." if run.fixed_error is not None else ".")


def _cell(value: Any) -> str:
    if isinstance(value, str) and value in COLOURS:
        return badge(value)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    return f"{value:.2g}" if isinstance(value, float) else escape(str(value))


class Table(pd.DataFrame):
    """A DataFrame that shows outcomes as badges, and long text in full."""

    MOST_ROWS = 60

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _repr_html_(self) -> str:
        labelled = not pd.api.types.is_integer_dtype(self.index) or self.index.name is not None
        shown = self.head(self.MOST_ROWS)
        header = [self.index.name or ""] * labelled + list(shown.columns)
        rows = [[f"<th style='text-align:left'>{escape(str(name))}</th>" for name in header]]
        for values in shown.itertuples(index=labelled):
            rows.append([f"<td style='text-align:left'>{_cell(value)}</td>" for value in values])
        head, *body = (f"<tr>{''.join(row)}</tr>" for row in rows)
        more = f"<p>The first {len(shown)} of {len(self)} rows.</p>" if len(shown) < len(self) else ""
        classes = "dataframe tex2jax_ignore mathjax_ignore"
        return f'<table class="{classes}"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>{more}'
