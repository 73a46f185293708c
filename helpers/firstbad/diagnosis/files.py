"""A diagnosis as a folder that can be shared, written without harm to what is there."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from firstbad.diagnosis import words
from firstbad.diagnosis.private import shareable
from firstbad.diagnosis.result import STORED, Diagnosis
from firstbad.errors import SetupError
from firstbad.records import BUG_SHOWED, check_format, json_text
from firstbad.workbook import unused_folder

INDEX, REPRO, ISSUE = "index.html", "repro.py", "issue.md"
USUAL = (INDEX, REPRO, ISSUE, STORED, "values.pt", "values.npz")
VERDICTS = (*BUG_SHOWED, "clean")


def render(template: str, diagnosis: Diagnosis) -> str:
    from firstbad.diagnosis.picture import around_culprits
    from firstbad.report import html

    return html.render(template, d=diagnosis, words=words, around_culprits=around_culprits)


def own_files(folder: Path) -> list[str]:
    """What an earlier diagnosis wrote there. Other files of those names are refused, as is a newer format."""
    earlier = _earlier(folder)
    ours = [STORED, *(Path(name).name for name in earlier["files"])] if earlier else []
    for name in USUAL:
        if (folder / name).exists() and name not in ours:
            raise SetupError(
                f"{folder / name} is not part of a diagnosis. Move it, or choose another folder."
            )
    return [name for name in dict.fromkeys(ours) if (folder / name).is_file()]


def _earlier(folder: Path) -> dict[str, Any]:
    try:
        stored = check_format(json.loads((folder / STORED).read_bytes()), folder / STORED)
        return stored if all(isinstance(name, str) for name in stored["files"]) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def save(diagnosis: Diagnosis, folder: Path) -> Path:
    earlier, ours = _earlier(folder), own_files(folder)
    if earlier.get("outcome") in VERDICTS and diagnosis.outcome not in VERDICTS:
        return save(diagnosis, unused_folder(folder, diagnosis.outcome))  # a typo must not cost a repro
    files = _contents(shareable(diagnosis))
    folder.mkdir(parents=True, exist_ok=True)
    if _was_edited(folder, ours, earlier):
        (kept := unused_folder(folder, "earlier")).mkdir()
        for name in ours:
            shutil.copy2(folder / name, kept / name)
    for name, content in files.items():
        (folder / f".{name}.part").write_bytes(content)
    for name in files:
        (folder / f".{name}.part").replace(folder / name)
    for name in set(ours) - files.keys():
        (folder / name).unlink()
    return folder / INDEX


def _contents(shared: Diagnosis) -> dict[str, bytes]:
    files = {INDEX: render("diagnosis_page.html", shared).encode()}
    if shared.outcome in BUG_SHOWED:
        files[ISSUE] = words.issue(shared).encode()
    if repro := shared.repro:
        files[REPRO] = repro.script.encode()
        files |= {repro.values_file: repro.values} if repro.values_file else {}
    stored = json.loads(json_text(**shared.to_json(), files=list(files)))
    checksums = {name: _checksum(content) for name, content in files.items()} | {STORED: _of_fields(stored)}
    return files | {STORED: json_text(**stored, checksums=checksums).encode()}


def _was_edited(folder: Path, names: list[str], earlier: dict[str, Any]) -> bool:
    """Also true if there is no telling, as in a folder that was written without checksums."""
    found = {
        name: _of_fields(earlier) if name == STORED else _checksum((folder / name).read_bytes())
        for name in names
    }
    written = earlier.get("checksums")
    return not found.items() <= (written if isinstance(written, dict) else {}).items()


def _of_fields(stored: dict[str, Any]) -> str:
    return _checksum(json.dumps({**stored, "checksums": None}, sort_keys=True).encode())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
