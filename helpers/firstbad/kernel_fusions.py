"""Which ONNX nodes and modules TensorRT put into which kernel. It needs a builder, and no GPU."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import pandas as pd

from firstbad.backends import backend_for
from firstbad.errors import SetupError
from firstbad.judge.outcomes import Failure
from firstbad.models import existing, is_onnx
from firstbad.pipeline.request import Request
from firstbad.records import imported_versions
from firstbad.report import pages
from firstbad.report.plots import Plot, label, plain
from firstbad.report.style import BLUE, Table
from firstbad.subjects.onnx.net import scope_of
from firstbad.workers import Died, Pool, scratch_folder

LONGEST_BUILD = 7200  # seconds
KERNEL = re.compile(
    r"(?:Name: (?P<name>[^,]+), LayerType: (?P<kind>\w+)).*Metadata: (?P<nodes>.*)", re.DOTALL
)
MOST_KERNELS = 40


@dataclass(frozen=True, repr=False)
class Fusions:
    release: str
    rows: list[dict[str, Any]]  # one for each node in each kernel

    @property
    def table(self) -> pd.DataFrame:
        """One row for each kernel, in the order that they run."""
        nodes = Table(self.rows, columns=["kernel", "kind", "node", "operation", "module"])
        listed = {
            "operation": ", ".join,
            "module": lambda names: ", ".join(dict.fromkeys(filter(None, names))),
        }
        return Table(nodes.groupby(["kernel", "kind"], sort=False).agg(listed).reset_index())

    def plot(self) -> Plot:
        kernels = list(dict.fromkeys(row["kernel"] for row in self.rows))
        rows = [row for row in self.rows if row["kernel"] in kernels[:MOST_KERNELS]]
        nodes = {row["node"]: row for row in sorted(rows, key=lambda row: row["order"])}
        figure = Plot(9, 2.2 + 0.24 * len(kernels[:MOST_KERNELS]))
        axes = figure.subplots()
        places = {name: at for at, name in enumerate(nodes)}
        for at, kernel in enumerate(kernels[:MOST_KERNELS]):
            xs = sorted(places[row["node"]] for row in rows if row["kernel"] == kernel)
            axes.plot(xs, [at] * len(xs), "s-", color=BLUE, markersize=6)
        names = [f"{row['module'][-18:]} {row['operation']}".strip() for row in nodes.values()]
        every = len(names) // 70 + 1
        axes.set_xticks(range(0, len(names), every), map(plain, names[::every]), rotation=90, fontsize=8)
        shown = kernels[:MOST_KERNELS]
        axes.set_yticks(
            range(len(shown)), [plain(name.removeprefix("__myl_")[:32]) for name in shown], fontsize=8
        )
        axes.set_ylim(max(len(shown), 1) - 0.5, -0.5)
        axes.grid(color="#eef0f2")
        part = f" (the first {MOST_KERNELS} of {len(kernels)})" * (len(kernels) > MOST_KERNELS)
        label(axes, f"The nodes in each kernel{part}", "ONNX node, in the order of the graph", "kernel")
        return figure

    def __repr__(self) -> str:
        return f"{self.release} built {len(self.table)} kernels.\n{self.table.to_string()}"

    def _repr_html_(self) -> str:
        return pages.render("fusions.html", fusions=self)


def fusions(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
) -> Fusions:
    """Build an engine for a torch model or any MODEL, and read its kernels from the builder's log."""
    backend = backend_for("tensorrt", is_onnx(model), options=options)
    with scratch_folder() as scratch, Pool(scratch) as pool:
        request = Request(model, args, kwargs, backend, None, None, None, scratch)
        if absent := request.absent():
            raise SetupError(absent)
        (found,) = pool.run([partial(_read_the_log, request)], LONGEST_BUILD)
    if isinstance(found, Died):
        raise SetupError(f"The builder died ({found.cause}). `diagnose` can find the operation.")
    return found


def _read_the_log(request: Request) -> Fusions:
    loaded: Any = request.load()
    backend: Any = request.backend
    backend.check()
    try:
        if request.is_file:
            engine = backend.build(str(existing(request.model)), calls=loaded.feeds)
            graph = ir.load(existing(request.model)).graph
        else:
            built = loaded.build(backend)[1]
            engine, graph = built.engine, built.graph
    except Exception as error:
        raise SetupError(f"No engine was built. {Failure.of(error).message}") from error
    package = backend.package.replace("_", "-")
    return Fusions(f"{package} {imported_versions()[package]}", _rows(engine.log, graph))


def _rows(log: list[str], graph: Any) -> list[dict[str, Any]]:
    nodes = {node.name or f"node_of_{node.outputs[0].name}": (at, node) for at, node in enumerate(graph)}
    lines = (part for line in log for part in re.split(r"\n(?=Name: )", line))
    rows = []
    for kernel in filter(None, map(KERNEL.search, lines)):
        for name in dict.fromkeys(re.findall(r"\[ONNX Layer: ([^\]]+)\]", kernel["nodes"])):
            if name in nodes:
                order, node = nodes[name]
                module = (scope_of(name, node.metadata_props) or ("",))[-1]
                place = {"node": name, "operation": node.op_type, "module": module, "order": order}
                rows.append({"kernel": kernel["name"], "kind": kernel["kind"], **place})
    return rows
