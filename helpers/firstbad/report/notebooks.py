"""Read an executed notebook. Nothing in it is run."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode

from firstbad.errors import SetupError
from firstbad.records import VERDICT_MIME, Run, check_format
from firstbad.report.privacy import Scrubber
from firstbad.workbook import read_text


def read_notebook(path: Path) -> NotebookNode:
    try:
        notebook = nbformat.reads(read_text(path), as_version=4)
        if not all(isinstance(cell.source, str) and cell.cell_type for cell in notebook.cells):
            raise ValueError("a cell has no source")
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise SetupError(f"{path} cannot be read as a notebook ({reason}). Save it from Jupyter.") from error
    return notebook


def title_of(notebook: NotebookNode) -> str:
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# +(.+)", prose, re.MULTILINE)
    return heading[1].replace("`", "").strip() if heading else ""


def run_of(notebook: NotebookNode, path: Path, stopped: str = "") -> Run:
    """The verdict in a notebook. `stopped` says why its kernel ended early, where that is known.

    papermill's own status is no guide: it reads "completed" after a dead kernel, and after sys.exit(0).
    """
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    verdicts = [output.data[VERDICT_MIME] for output in outputs if VERDICT_MIME in output.get("data", {})]
    raised = [
        output
        for cell in cells
        for output in cell.get("outputs", [])
        if output.output_type == "error" and "raises-exception" not in cell.metadata.get("tags", [])
    ]
    if stopped:
        run = Run("error", stopped)
    elif raised:
        run = _run_that_raised(raised[0])
    elif any(cell.get("execution_count") is None for cell in cells):
        run = Run("error", "The notebook did not run to its end.")
    elif not verdicts:
        run = Run("error", "The notebook recorded no verdict. End it with a call to firstbad.record().")
    else:
        run = Run.from_json(check_format(verdicts[-1], path))
    parameters = dict(notebook.metadata.get("papermill", {}).get("parameters", {}))
    return replace(run, title=title_of(notebook), parameters=parameters)


def run_of_plain_papermill(notebook: NotebookNode, path: Path) -> Run:
    origin = notebook.metadata.get("papermill", {}).get("input_path") or path
    return replace(run_of(notebook, path), notebook=Path(origin).stem, environment=path.stem)


def scrubber_for(notebook: NotebookNode, folders: Mapping[Path, str]) -> Scrubber:
    return Scrubber(folders, vocabulary=" ".join(cell.source for cell in notebook.cells))


def _run_that_raised(output: Any) -> Run:
    absent = re.fullmatch(r"No module named '(\w+)'", output.evalue)
    if output.ename == "ModuleNotFoundError" and absent and absent[1] != "firstbad":
        return Run("skipped", f"{absent[1]} is not installed in this environment.")
    if output.ename == "SetupError":
        return Run("error", output.evalue)
    message = output.evalue.strip().partition("\n")[0]
    return Run("error", f"The notebook raised {output.ename}: {message}")
