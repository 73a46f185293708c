"""Find notebooks, and check parameters against them before anything runs."""

import ast
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from firstbad import workbook
from firstbad.errors import SetupError, unknown
from firstbad.models import is_pretrained
from firstbad.report.notebooks import read_notebook, title_of
from firstbad.sweep.environments import digest

NOT_INVESTIGATIONS = {"summary", "your_model"}
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Investigation:
    path: Path
    title: str
    defaults: dict[str, Any]
    needs_compiler: bool
    text: str  # the notebook itself

    @property
    def name(self) -> str:
        return self.path.stem

    @classmethod
    def load(cls, path: Path) -> "Investigation":
        notebook = read_notebook(path)
        cells = [cell.source for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
        needs_compiler = notebook.metadata.get("firstbad", {}).get("needs_compiler", False)
        defaults = _defaults(cells[0], path) if cells else {}
        return cls(path, title_of(notebook), defaults, needs_compiler, workbook.read_text(path))


def _defaults(source: str, path: Path) -> dict[str, Any]:
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        statements = ast.parse(TransformerManager().transform_cell(source)).body
    except SyntaxError as error:
        raise SetupError(
            f"Line {error.lineno} of the parameters cell in {path}: {error.msg}. Mend it."
        ) from error
    defaults = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                defaults[name] = _literal(ast.unparse(value), otherwise=None) if value else None
    return defaults


def _literal(text: str, otherwise: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return otherwise


def find(names: Sequence[str]) -> list[Investigation]:
    """Notebooks by path or stem. With no name, every investigation in the workbook."""
    if names:
        paths = list(dict.fromkeys(_find_one(name).resolve() for name in names))
    else:
        folder = workbook.root() / "notebooks"
        paths = [path for path in sorted(folder.glob("*.ipynb")) if path.stem not in NOT_INVESTIGATIONS]
        if not paths:
            raise SetupError(f"{folder} holds no investigation. Name a notebook to run.")
    stems = [path.stem for path in paths]
    if twice := next((stem for stem in stems if stems.count(stem) > 1), None):
        raise SetupError(f"Two of the notebooks are named {twice}. Rename one, or run them apart.")
    return [Investigation.load(path) for path in paths]


def _find_one(name: str) -> Path:
    if name.endswith(".ipynb") and Path(name).expanduser().is_file():
        return Path(name).expanduser()
    folders = [workbook.bundled(), workbook.root(), Path.cwd()]  # a later one wins
    known = {path.stem: path for folder in folders for path in (folder / "notebooks").glob("*.ipynb")}
    if (stem := name.removesuffix(".ipynb")) in known:
        return known[stem]
    raise unknown("notebook", name, known.keys() - {"summary"}, "Or give the path of an .ipynb file.")


def assign(
    investigations: Sequence[Investigation], given: Iterable[tuple[str, str]], most: int = 10_000
) -> list[list[dict[str, Any]]]:
    """For each notebook, every combination of its values. papermill itself would accept a misspelt name."""
    texts: dict[str, list[str]] = {}
    known = {name for each in investigations for name in each.defaults}
    for name, text in given:
        if name not in known:
            raise unknown("parameter", name, known, "" if known else "No cell is tagged `parameters`.")
        texts.setdefault(name, []).append(text)
    grids = []
    for notebook in investigations:
        axes = {
            name: {
                repr(value := _typed(name, text, notebook.defaults[name])): value for text in values
            }.values()
            for name, values in texts.items()
            if name in notebook.defaults
        }
        if (size := math.prod(map(len, axes.values()))) > most:
            raise SetupError(f"The grid has {size} points, and the limit here is {most}. Give fewer values.")
        grids.append([dict(zip(axes, point, strict=True)) for point in product(*axes.values())])
    return grids


def _typed(name: str, text: str, default: Any) -> Any:
    """The default's type decides, so a version such as 2.10 stays text."""
    try:
        match default:
            case str():
                return text
            case bool():
                return TRUTH[text.lower()]
            case int() | float():
                return type(default)(text)
            case list() | tuple() | dict():
                return ast.literal_eval(text)
    except (ValueError, KeyError, SyntaxError):
        kind = type(default).__name__
        raise SetupError(
            f"Parameter {name!r} takes a value of type {kind}, like {default!r}, not {text!r}."
        ) from None
    value = _literal(text, otherwise=text)
    return text if isinstance(value, float) and str(value) != text and "e" not in text.lower() else value


# Whatever `bisect` is given, as a notebook: a notebook itself, a repro.py or a MODEL.

SCRIPT = """from firstbad import record
from firstbad.notebook import run_script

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
        return find([target])[0], {}
    cells = [
        new_markdown_cell(f"# {'A repro' if is_script else 'A model'}, on one release", id="title"),
        new_code_cell('target, package, options = "", "", {}', metadata={"tags": ["parameters"]}, id="given"),
        new_code_cell(SCRIPT if is_script else MODEL, id="verdict"),
    ]
    # Never written. Its name keeps the runs of different targets apart in a merged report.
    content: list[Any] = [
        file.read_bytes() if file.suffix == ".py" else file.is_file() and file.stat().st_size
    ]
    content += [] if is_script else [target, *sorted(options.items())]
    path = Path.cwd() / f"{'repro' if is_script else 'model'}-{digest(content)[:6]}.ipynb"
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
