"""A diagnosis as a folder that can be shared."""

import json
from dataclasses import replace
from pathlib import Path

from firstbad.diagnosis import words
from firstbad.diagnosis.result import STORED, Diagnosis
from firstbad.errors import SetupError
from firstbad.records import BUG_SHOWED, json_text
from firstbad.report.privacy import Scrubber

INDEX, REPRO, ISSUE = "index.html", "repro.py", "issue.md"


def render(template: str, diagnosis: Diagnosis) -> str:
    from firstbad.diagnosis.picture import around_culprits
    from firstbad.report import html

    return html.render(template, d=diagnosis, words=words, around_culprits=around_culprits)


def own_files(folder: Path) -> list[str]:
    """What an earlier diagnosis wrote there. Anything else of those names is refused."""
    try:
        ours = [STORED, *json.loads((folder / STORED).read_bytes())["files"]]
    except (OSError, ValueError, KeyError, TypeError):
        ours = []
    for name in (INDEX, REPRO, ISSUE, STORED, "values.pt", "values.npz"):
        if (folder / name).exists() and name not in ours:
            raise SetupError(
                f"{folder / name} is not part of a diagnosis. Move it, or choose another folder."
            )
    return [Path(name).name for name in ours]


def save(diagnosis: Diagnosis, folder: Path) -> Path:
    earlier, scrubber = (
        own_files(folder),
        Scrubber(vocabulary=" ".join(each.code for each in diagnosis.culprits)),
    )
    shared = replace(
        diagnosis,
        summary=scrubber.text(diagnosis.summary),
        detail=scrubber.text(diagnosis.detail),
        notes=scrubber.json(diagnosis.notes),
        culprits=[replace(each, detail=scrubber.text(each.detail)) for each in diagnosis.culprits],
    )
    files = {INDEX: render("diagnosis_page.html", shared).encode()}
    if shared.outcome in BUG_SHOWED:
        files[ISSUE] = words.issue(shared).encode()
    if repro := shared.repro:
        files[REPRO] = repro.script.encode()
        files |= {repro.values_file: repro.values} if repro.values_file else {}
    files[STORED] = json_text(**shared.to_json(), files=list(files)).encode()
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f".{name}.part").write_bytes(content)
    for name in files:
        (folder / f".{name}.part").replace(folder / name)
    for name in set(earlier) - files.keys():
        (folder / name).unlink(missing_ok=True)
    return folder / INDEX
