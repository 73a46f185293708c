"""A diagnosis as the first draft of an investigation."""

import ast
import re
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from firstbad import workbook
from firstbad.backends import offered
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError

SETTINGS = ("dtype", "steps", "cache", "options", "gradients")
TORCH_CALL = """model, calls = make()
diagnosis = diagnose(model, calls, backend={backend})
diagnosis"""
DECODE_CALL = """model, tokens, mask = make()
prompt = {{"input_ids": tokens[:, :LENGTH], "attention_mask": mask[:, :LENGTH]}}
diagnosis = diagnose(model, prompt, backend={backend})
diagnosis"""
ONNX_CALL = """with tempfile.TemporaryDirectory() as folder:
    files = {{}}
    for graph in ({graphs},):
        files[graph.__name__] = Path(folder) / f"{{graph.__name__}}.onnx"
        files[graph.__name__].write_bytes(graph())
    diagnosis = diagnose(files["faulty"], FEEDS, reference=files.get("reference"), backend={backend})
diagnosis"""


def write_investigation(folder: Path, name: str) -> Path:
    diagnosis = Diagnosis.load(folder)
    if not diagnosis.repro:
        why = (
            "it was made with --locate-only, or the bug needs the model's own code"
            if diagnosis.culprits
            else f"its outcome is `{diagnosis.outcome}`"
        )
        raise SetupError(f"The diagnosis in {folder} has no repro.py to start from: {why}.")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise SetupError(f"{name!r} cannot name a notebook. Use letters, digits, _ and -.")
    path = workbook.from_top("notebooks") / f"{name.removesuffix('.ipynb')}.ipynb"
    if path.exists():
        raise SetupError(f"{path} exists already. Choose another name.")
    path.parent.mkdir(exist_ok=True)
    script = diagnosis.repro.script
    if values := diagnosis.repro.values_file:
        kept = path.with_suffix(f".{values}")  # beside the notebook, so that reports do not carry the values
        kept.write_bytes(diagnosis.repro.values)
        script = script.replace(
            f'Path(__file__).with_name("{values}")', f"Path(values_folder) / {kept.name!r}"
        )
    nbformat.write(_notebook(diagnosis, script), path)
    return path


def _notebook(diagnosis: Diagnosis, script: str) -> nbformat.NotebookNode:
    imports, defined = _parts(script)
    names = {name for own, _ in defined for name in own}
    is_onnx, is_decode = "faulty" in names, diagnosis.backend == "decode"
    known = diagnosis.backend in offered()
    parameters = f'backend = "{diagnosis.backend}"  # What to judge the repro on.' if known else ""
    if "values_folder" in script:
        parameters += '\nvalues_folder = "."  # Where the file of real values is.'
    graphs = ", ".join(name for name in ("faulty", "reference") if name in names)
    backend = "backend" if known else "build"
    backend += "".join(f", {name}={x!r}" for name, x in diagnosis.settings.items() if name in SETTINGS)
    call = (ONNX_CALL if is_onnx else DECODE_CALL if is_decode else TORCH_CALL).format(
        backend=backend, graphs=graphs
    )
    definitions = _needed_by(call.replace(f"backend={backend}", "" if known else "build"), defined)
    imports = list(dict.fromkeys([*(["import tempfile", "from pathlib import Path"] * is_onnx), *imports]))
    used = [
        line
        for line in imports
        if re.search(rf"\b{re.escape(line.split()[-1])}\b", "\n".join([*definitions, call]))
    ]
    culprit = diagnosis.culprits[0]
    ops = ", ".join(f"`{re.sub(r'[^A-Za-z0-9_.]', '', op)}`" for op in culprit.ops[:6])
    symptom = "crashes on" if diagnosis.outcome == "crash" else "gives a wrong result for"
    versions = ", ".join(f"{package} {version}" for package, version in diagnosis.versions.items())
    package = "onnxruntime" if is_onnx and not known else diagnosis.package
    cells = [
        new_markdown_cell(
            f"# The {diagnosis.backend} backend {symptom} {ops}\n\n"
            f"This bug was found in a larger model, with {versions}, and shrunk to the repro below. "
            "Every result here is **live**, on the releases that this kernel imports."
        ),
        new_code_cell(parameters.strip(), metadata={"tags": ["parameters"]}),
        new_code_cell("\n".join([*used, "", "from firstbad import diagnose, record"])),
        new_markdown_cell(
            "## The minimal repro\n\nThe operations that the bug needs, with the shapes that they had."
        ),
        new_code_cell("\n\n\n".join(definitions)),
        new_markdown_cell(
            "## Where it enters, and how to avoid it\n\n"
            "The diagnosis judges the repro against its reference, with no tolerance to choose. "
            "Where the bug shows, it names the stage at which the fault enters, "
            "and proves a workaround if it finds one."
        ),
        new_code_cell(call),
        new_markdown_cell("## The verdict"),
        new_code_cell(f'record(diagnosis, package="{package}")'),
    ]
    metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "firstbad": {"needs_compiler": diagnosis.backend == "inductor"},
    }
    return new_notebook(cells=cells, metadata=metadata)


def _parts(script: str) -> tuple[list[str], list[tuple[set[str], str]]]:
    """The script's imports, and each definition with the names that it makes. It is read, and never run."""
    try:
        statements = ast.parse(script).body
    except SyntaxError as error:
        raise SetupError(f"repro.py has a syntax error in line {error.lineno}. Mend it first.") from error
    imports, defined, lines = [], [], script.splitlines()
    for statement in statements:
        start = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
        text = "\n".join(lines[start - 1 : statement.end_lineno])
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imports.append(text)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined.append(({statement.name}, text))
        elif text.startswith("torch."):  # a global setting
            defined.append(({"torch"}, text))
        elif isinstance(statement, ast.Assign) and not text.startswith("sys."):
            defined.append(({x.id for x in ast.walk(statement.targets[0]) if isinstance(x, ast.Name)}, text))
    return imports, defined


def _needed_by(code: str, defined: list[tuple[set[str], str]]) -> list[str]:
    """The notebook has firstbad to judge with, so it needs none of the script's own machinery."""
    kept = {text for _, text in defined if re.match(r"@.*(custom_op|register_fake)", text)}
    while True:
        words = set(re.findall(r"(?<![\w.])\w+", "\n".join([code, *kept])))
        if not (more := {text for names, text in defined if names & words} - kept):
            return [text for _, text in defined if text in kept]
        kept |= more
