"""One notebook, in one environment, with one set of parameters. It can be sent to another machine."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from firstbad.records import Run
from firstbad.report.privacy import Scrubber
from firstbad.sweep.environments import Environment, digest
from firstbad.sweep.investigations import Investigation


@dataclass(frozen=True)
class Limits:
    seconds: float = 900
    gibibytes: float | None = None


@dataclass(frozen=True)
class Job:
    investigation: Investigation
    environment: Environment
    parameters: dict[str, Any]
    limits: Limits = Limits()
    in_a_grid: bool = False
    force: bool = False
    home: Path = field(default_factory=Path.home)  # the sender's, which a worker must hide too

    @property
    def stem(self) -> str:
        point = f"--{digest(sorted(self.parameters.items()))[:8]}" if self.in_a_grid else ""
        return f"{self.investigation.name}--{self.environment.slug}{point}"

    @property
    def needs_gpu(self) -> bool:
        return self.environment.needs_gpu or str(self.parameters.get("device")).startswith("cuda")

    def stamp(self, run: Run, scrubber: Scrubber | None = None) -> Run:
        """Say whose result this is, in a form that can be shared."""
        scrubber, python = scrubber or Scrubber({self.home: "~"}), self.environment.python
        return replace(
            run,
            notebook=self.investigation.name,
            title=scrubber.text(self.investigation.title),
            environment=scrubber.text(self.environment.name) if python else self.environment.name,
            parameters=scrubber.json(self.parameters),
            detail=scrubber.text(run.detail),
        )
