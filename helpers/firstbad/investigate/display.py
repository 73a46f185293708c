"""Tables and source code for a notebook."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from IPython.display import display

from firstbad.report.style import Table, highlighted

if TYPE_CHECKING:
    from firstbad.diagnosis.result import Diagnosis
    from firstbad.locate.trial import Trial


def table(trials: Mapping[Any, "Trial | Diagnosis"]) -> pd.DataFrame:
    """One row for each named trial or diagnosis."""
    rows = [(trial.outcome, trial.error, _failure(trial)) for trial in trials.values()]
    frame = Table(rows, index=list(trials), columns=["outcome", "error", "failure"]).astype({"error": float})
    return frame if any(frame["failure"]) else frame.drop(columns="failure")


def _failure(trial: Any) -> str:
    return "" if trial.outcome in ("clean", "wrong") else trial.detail or trial.summary


def show_source(*objects: Any) -> None:
    """Show functions as they are installed, so that the notebook cannot drift from the code that ran."""
    source = "\n\n".join(textwrap.dedent(inspect.getsource(each)) for each in objects)
    display({"text/html": highlighted(source), "text/plain": source}, raw=True)
