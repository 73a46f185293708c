"""Tables and source code for a notebook."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from firstbad.report.style import Table

if TYPE_CHECKING:
    from firstbad.investigate.trials import Trial


def table(trials: Mapping[Any, "Trial"]) -> pd.DataFrame:
    """One row for each named trial."""
    rows = [(trial.outcome, trial.error, str(trial.failure or "")) for trial in trials.values()]
    frame = Table(rows, index=list(trials), columns=["outcome", "error", "failure"]).astype({"error": float})
    return frame if any(frame["failure"]) else frame.drop(columns="failure")


def show_source(*objects: Any) -> None:
    """Show functions as they are installed, so that the notebook cannot drift from the code that ran."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(each)) for each in objects)
    formatter = HtmlFormatter(noclasses=True, style="friendly", prestyles="color:#222;padding:.7em 1em")
    display({"text/html": highlight(source, PythonLexer(), formatter), "text/plain": source}, raw=True)
