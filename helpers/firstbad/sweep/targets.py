"""Whatever `bisect` is given, as a notebook: a notebook itself, a repro.py or a MODEL."""

import ast
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from firstbad.errors import SetupError
from firstbad.models.forms import is_pretrained
from firstbad.sweep import investigations
from firstbad.sweep.investigations import Investigation

SCRIPT = """from firstbad import record
from firstbad.investigate.scripts import run_script

record(run_script(target, package), package=package)"""
MODEL = """from firstbad import diagnose, record

record(diagnose(target, verdict_only=True, **options), package=package)"""


def as_notebook(target: str, package: str, options: dict[str, Any]) -> tuple[Investigation, dict[str, Any]]:
    """The notebook and its parameters. `options` are those of `diagnose`, for a MODEL."""
    file = Path(target.rpartition(":")[0] if ".py:" in target else target).expanduser()
    is_model = is_pretrained(target) or file.suffix.lower() in (".py", ".pt2", ".onnx")
    if is_model and not target.startswith("hf:") and not file.exists():
        raise SetupError(f"There is no file {file}. Check the path.")
    is_script = is_model and target.endswith(".py") and not _has_a_builder(file)
    if options and (is_script or not is_model):
        raise SetupError(f"--{next(iter(options))} is for a MODEL, and {target} is not one. Leave it out.")
    if not is_model:
        return investigations.find([target])[0], {}
    cells = [
        new_markdown_cell(f"# {'A repro' if is_script else 'A model'}, on one release", id="title"),
        new_code_cell('target, package, options = "", "", {}', metadata={"tags": ["parameters"]}, id="given"),
        new_code_cell(SCRIPT if is_script else MODEL, id="verdict"),
    ]
    path = (
        Path.cwd() / f"{'repro' if is_script else 'model'}.ipynb"
    )  # never written: it names the run's folder
    notebook = Investigation(path, file.name, {}, False, nbformat.writes(new_notebook(cells=cells)))
    return notebook, {"target": target, "package": package, "options": options}


def _has_a_builder(file: Path) -> bool:
    try:
        statements = ast.parse(file.read_bytes()).body
    except SyntaxError as error:
        raise SetupError(f"{file} has a syntax error in line {error.lineno}. Mend it first.") from error
    builders = [
        each.args for each in statements if isinstance(each, ast.FunctionDef) and each.name == "build"
    ]
    imported = [
        alias.asname or alias.name
        for each in statements
        if isinstance(each, ast.ImportFrom)
        for alias in each.names
    ]
    return "build" in imported or any(len(each.args) == len(each.defaults) for each in builders)
