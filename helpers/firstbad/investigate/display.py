"""Tables and source code for a notebook."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display

from firstbad.report.style import Table, highlighted

if TYPE_CHECKING:
    from firstbad.locate.trial import Trial


def table(trials: Mapping[Any, "Trial"]) -> pd.DataFrame:
    """One row for each named trial."""
    rows = [(trial.outcome, trial.error, str(trial.failure or "")) for trial in trials.values()]
    frame = Table(rows, index=list(trials), columns=["outcome", "error", "failure"]).astype({"error": float})
    return frame if any(frame["failure"]) else frame.drop(columns="failure")


def show_source(*objects: Any) -> None:
    """Show functions as they are installed, so that the notebook cannot drift from the code that ran."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(each)) for each in objects)
    display({"text/html": highlighted(source), "text/plain": source}, raw=True)
