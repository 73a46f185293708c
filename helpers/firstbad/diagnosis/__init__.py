"""A finished diagnosis: plain data that can show, plot and save itself."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstbad.errors import SetupError
from firstbad.records import BUG_SHOWED, Culprit, Evidence, Outcome, Repro, Workaround, check_format, convert

if TYPE_CHECKING:
    import pandas as pd

    from firstbad.report.plots import Plot

STORED = "diagnosis.json"
PACKAGES = {
    "onnxruntime": ("onnxruntime",),
    "tensorrt": ("tensorrt", "tensorrt-rtx"),
    "torch-tensorrt": ("torch-tensorrt",),
    "decode": ("transformers",),
}
TORCHS_STAGES = ("tracing", "decomposition", "exporter")


@dataclass(frozen=True, repr=False)
class Diagnosis:
    outcome: Outcome
    summary: str
    model: str = ""
    backend: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # what else `diagnose` needs to see it again
    evidence: Evidence = "live"
    detail: str = ""
    error: float | None = None
    rounding: float | None = None
    culprits: list[Culprit] = field(default_factory=list)
    workaround: Workaround | None = None
    repro: Repro | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    full_builds: int = 0
    builds: int = 0  # of any size
    seconds: float = 0.0
    versions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    private: frozenset[str] = frozenset()  # words of the user's data, which `save` takes out of messages

    @property
    def stage(self) -> str | None:
        return self.culprits[0].stage if self.culprits else None

    @property
    def exit_code(self) -> int:
        return 0 if self.outcome == "clean" else 1 if self.outcome in BUG_SHOWED else 2

    @property
    def by_step(self) -> bool:
        return any("step" in row for row in self.rows[:1])

    @property
    def has_errors_to_plot(self) -> bool:
        """A crash has none, unless decoding got some way or another operation is wrong as well."""
        if self.by_step or self.outcome != "crash":
            return bool(self.rows)
        return any(row["outcome"] == "wrong" for row in self.rows)

    @property
    def package(self) -> str:
        """The package whose release this speaks of: the backend's own, unless the fault came before it."""
        own = PACKAGES.get(self.backend, ()) if self.stage not in TORCHS_STAGES else ()
        return next((name for name in own if name in self.versions), "torch")

    @property
    def table(self) -> "pd.DataFrame":
        """The error that each operation made and inherited, in multiples of what rounding explains.

        For decoding: the error of each layer at each step, as it is and in those multiples.
        """
        from firstbad.report.style import Table

        if self.by_step:
            return Table(self.rows).astype({"error": float, "excess": float})
        columns = ["module", "operation", "source", "made", "inherited", "outcome"]
        return Table(self.rows, columns=columns).astype({"made": float, "inherited": float})

    def plot(self) -> "Plot":
        from firstbad.report.plots import plot_operations, plot_steps

        return (plot_steps if self.by_step else plot_operations)(self.table)

    def save(self, folder: str | Path) -> Path:
        """Write index.html, diagnosis.json and, for a bug, repro.py and issue.md. Returns the page's path.

        They hold none of the user's data. Files that the user has edited are kept in a folder inside.
        """
        from firstbad.diagnosis.files import save

        return save(self, Path(folder))

    def __repr__(self) -> str:
        from firstbad.diagnosis.words import in_text

        return in_text(self)

    def _repr_html_(self) -> str:
        from firstbad.diagnosis.files import render

        return render("diagnosis.html", self)

    def to_json(self) -> dict[str, Any]:
        data = asdict(replace(self, repro=None, private=frozenset()))
        del data["private"]
        repro = self.repro and {
            "confirmed": self.repro.confirmed,
            "output": self.repro.output,
            "values_file": self.repro.values_file,
        }
        return {**data, "stage": self.stage, "repro": repro}

    @classmethod
    def load(cls, folder: str | Path) -> "Diagnosis":
        path = Path(folder) / STORED
        try:
            data = check_format(json.loads(path.read_bytes()), path)
            if repro := data["repro"]:
                values = path.with_name(repro["values_file"]) if repro["values_file"] else None
                repro["script"] = path.with_name("repro.py").read_text(encoding="utf-8-sig")
                repro["values"] = values.read_bytes() if values and values.is_file() else b""
            return convert(data, cls)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{folder} holds no diagnosis that can be read ({error}).") from error
