"""What a check found."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstbad.locate.sources import shorten
from firstbad.records import Culprit, Outcome
from firstbad.torch_graphs.places import Place

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Check:
    outcome: Outcome
    summary: str
    culprits: list[Culprit]

    @property
    def table(self) -> "pd.DataFrame":
        from firstbad.report.style import Table

        rows = [(x.module, ", ".join(x.ops), x.detail, x.source, x.code) for x in self.culprits]
        return Table(rows, columns=["module", "operation", "finding", "source", "code"])

    def __repr__(self) -> str:
        lines = [f"  {x.module or 'model'}, at {x.source}: {x.detail}" for x in self.culprits]
        return "\n".join([f"{self.outcome}: {self.summary}", *lines])

    def _repr_html_(self) -> str:
        from firstbad.report.html import render

        return render("check.html", check=self)


def culprit_at(place: Place, ops: Iterable[str], detail: str, outcome: Outcome = "wrong") -> Culprit:
    source = shorten(place.source) if place.source else None
    return Culprit(place.module, list(ops), source, place.code, outcome, detail)
