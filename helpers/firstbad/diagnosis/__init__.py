"""A finished diagnosis: plain data that can show, plot and save itself."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstbad.errors import SetupError
from firstbad.records import (
    BUG_SHOWED,
    MENDED,
    Culprit,
    Evidence,
    Outcome,
    Repro,
    Workaround,
    check_format,
    convert,
)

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
    is_a_loss: bool = False  # the error is what a narrow type explains, so there is no bug to report
    mended: dict[str, bytes] = field(default_factory=dict)  # mended.onnx and any file beside it, by name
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
    def by_cost(self) -> bool:
        return any("cost" in row for row in self.rows[:1])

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
        For an int8 or float16 file: its layers, by what each costs at the outputs.
        """
        from firstbad.report.style import Table

        if self.by_cost:
            return Table(self.rows).astype({"cost": float, "own error": float})
        if self.by_step:
            return Table(self.rows).astype({"error": float, "excess": float})
        columns = ["module", "operation", "source", "made", "inherited", "outcome"]
        return Table(self.rows, columns=columns).astype({"made": float, "inherited": float})

    def plot(self) -> "Plot":
        from firstbad.report.plots import plot_operations, plot_steps
        from firstbad.report.ranking import plot_costs

        if self.by_cost:
            return plot_costs(self.table, self.settings.get("budget"))
        return (plot_steps if self.by_step else plot_operations)(self.table)

    def save(self, folder: str | Path) -> Path:
        """Write index.html, diagnosis.json and, for a bug, repro.py and issue.md. Returns the page's path.

        They hold none of the user's data, but for a lossy file's mended.onnx, which has its weights.
        Files that the user has edited are kept in a folder inside.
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
        data = asdict(replace(self, repro=None, private=frozenset(), mended={}))
        del data["private"], data["mended"]
        repro = self.repro and {
            "confirmed": self.repro.confirmed,
            "output": self.repro.output,
            "values_file": self.repro.values_file,
            "holds_code": self.repro.holds_code,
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
            files = [path.with_name(x) for x in data.get("files", ()) if Path(x).stem == Path(MENDED).stem]
            return replace(convert(data, cls), mended={x.name: x.read_bytes() for x in files if x.is_file()})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(f"{folder} holds no diagnosis that can be read ({error}).") from error
