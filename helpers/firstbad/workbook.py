"""Where the workbook's files are."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from firstbad.errors import TEXT_BYTES

PACKAGE = Path(__file__).resolve().parent
ENVIRONMENTS = Path("data/environments.toml")


def bundled() -> Path:
    """The workbook that came with the package: a copy in a wheel, the checkout in an editable install."""
    copy = PACKAGE / "bundled"
    return copy if copy.is_dir() else PACKAGE.parents[1]


def surrounding() -> Path | None:
    """The workbook that the current folder lies in."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ENVIRONMENTS).is_file()), None)


def root() -> Path:
    return surrounding() or bundled()


def read_text(path: Path) -> str:
    """A file that a person saved: UTF-8 with or without a BOM, or the UTF-16 that PowerShell writes."""
    TEXT_BYTES.check(path.stat().st_size, path.name)
    return (content := path.read_bytes()).decode(json.detect_encoding(content))


def quoted(name: str) -> dict[str, Any]:
    """Figures from a bug report. They are quotations, never results."""
    own, packaged = (folder / "data" / "quoted" / f"{name}.json" for folder in (root(), bundled()))
    return json.loads(read_text(own if own.is_file() else packaged))


def from_top(path: str | Path) -> Path:
    """A relative path starts from the workbook, though a notebook's kernel starts in notebooks/."""
    return (surrounding() or Path.cwd()) / Path(path).expanduser()


def outputs() -> Path:
    return from_top("outputs")


def unused_folder(parent: Path, prefix: str) -> Path:
    stamp = f"{prefix}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (parent / (f"{stamp}-{count}" if count else stamp) for count in range(1000))
    return next(folder for folder in candidates if not folder.exists())
