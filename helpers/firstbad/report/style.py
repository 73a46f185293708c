"""How outcomes look, everywhere. Colour never stands alone: each outcome is also written out."""

import re
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers.python import PythonLexer

from firstbad.records import BUG_SHOWED, Outcome, Run

# Okabe and Ito's palette, which stays distinct under the common forms of colour blindness.
BLUE, SKY, ORANGE, VERMILION, PURPLE, GREEN = "#0072B2", "#56B4E9", "#E69F00", "#D55E00", "#CC79A7", "#009E73"
GREY, INK = "#8a8f98", "#1c2026"
COLOURS: dict[Outcome, str] = {
    "wrong": "#B84A00",  # a darker vermilion, on which white text can be read
    "crash": "#F0E442",
    "clean": BLUE,
    "other": "#C9CDD3",
    "skipped": "#EEF0F2",
    "error": INK,
}
CODE_STYLE = "default"  # of Pygments. Each of its colours has a contrast of 4.5:1 on CODE_LOOK's ground
CODE_LOOK = "color:#222;background-color:#f8f8f8;padding:.7em 1em;white-space:pre;overflow-x:auto"


def text_colour(outcome: Outcome) -> str:
    return "white" if outcome in ("wrong", "clean", "error") else INK


def badge(outcome: Outcome) -> str:
    look = f"background:{COLOURS[outcome]};color:{text_colour(outcome)}"
    return f'<span style="{look};padding:.1em .55em;border-radius:.3em;font-weight:600">{outcome}</span>'


def unbroken_numbers(html: str) -> str:
    """For HTML with no tags. A browser would break 1.2e-07 at its hyphen."""
    return re.sub(r"\b\d[\d.]*e[-+]\d+", r'<span style="white-space:nowrap">\g<0></span>', html)


def prose(text: str) -> str:
    return unbroken_numbers(escape(text))


def banner(outcome: Outcome, text: str) -> str:
    look = (
        f"border-left:4px solid {COLOURS[outcome]};padding:.4em .8em;margin:.3em 0;overflow-wrap:break-word"
    )
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{look}">{badge(outcome)} {prose(text)}</div>'


def highlighted(source: str, to_copy: bool = False) -> str:
    """Code with its colours inline, as JupyterLab needs. One click selects all of code that is `to_copy`."""
    look = CODE_LOOK + (";-webkit-user-select:all;user-select:all" if to_copy else "")
    formatter = HtmlFormatter(noclasses=True, style=CODE_STYLE, prestyles=look)
    return highlight(source, PythonLexer(), formatter)


def fix_sentence(run: Run) -> str:
    if run.outcome == "clean":
        return "Nothing went wrong, so no fix is claimed."
    if run.outcome not in BUG_SHOWED:
        return "This says nothing of the bug, or of a fix."
    if run.fix_verified is None:
        return "There is no proven fix."
    if not run.fix_verified:
        return "The fix is NOT verified."
    error = "" if run.fixed_error is None else f" (error {run.fixed_error:.2g})"
    if run.stands_in_for:
        return f"The fix is verified on the stand-in{error}, and is unproven on {run.stands_in_for}."
    return f"The fix is verified{error}."


def around_culprits(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most so many rows, in their order: those that are wrong or crash, and the nearest to them."""
    guilty = np.zeros(len(table), dtype=bool)
    if "outcome" in table:
        guilty = table["outcome"].isin(BUG_SHOWED).to_numpy()
    elif "excess" in table:  # of decoding, in which a step that raised has no figure
        guilty = ~table["excess"].le(1).to_numpy()
    if len(table) <= most or not guilty.any():
        return table.head(most)
    distances = abs(np.arange(len(table))[:, None] - np.flatnonzero(guilty)[:most]).min(axis=1)
    return table.iloc[np.sort(np.argsort(distances, kind="stable")[:most])]


def _cell(value: Any) -> str:
    if isinstance(value, str) and value in COLOURS:
        text = badge(value)
    elif pd.api.types.is_scalar(value) and pd.isna(value):
        text = ""
    else:
        text = f"{value:.2g}" if isinstance(value, float) else prose(str(value))
    look = "min-width:16em" if isinstance(value, str) and len(value) > 32 else "white-space:nowrap"
    return f"<td style='text-align:left;{look}'>{text}</td>"


class Table(pd.DataFrame):
    """A DataFrame that shows outcomes as badges, and long text in full. It never hides a culprit's row."""

    MOST_ROWS = 60

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def _shown(self) -> tuple[pd.DataFrame, str]:
        shown = around_culprits(self, self.MOST_ROWS)
        if len(shown) == len(self):
            return shown, ""
        if shown.index.equals(self.index[: len(shown)]):
            return shown, f"The first {len(shown)} of {len(self)} rows."
        return shown, f"{len(shown)} of {len(self)} rows: the nearest to what went wrong."

    def __repr__(self) -> str:
        shown, note = self._shown()
        return f"{shown.to_string()}\n{note}".rstrip()

    def _repr_html_(self) -> str:
        shown, note = self._shown()
        labelled = not pd.api.types.is_integer_dtype(self.index) or self.index.name is not None or bool(note)
        header = [self.index.name or ""] * labelled + list(shown.columns)
        rows = [[f"<th style='text-align:left'>{escape(str(name))}</th>" for name in header]]
        rows += [list(map(_cell, values)) for values in shown.itertuples(index=labelled)]
        head, *body = (f"<tr>{''.join(row)}</tr>" for row in rows)
        classes = "dataframe tex2jax_ignore mathjax_ignore"
        table = f'<table class="{classes}"><thead>{head}</thead><tbody>{"".join(body)}</tbody></table>'
        return f'<div style="overflow-x:auto">{table}</div>' + (f"<p>{note}</p>" if note else "")
