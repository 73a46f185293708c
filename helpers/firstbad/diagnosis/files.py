"""A diagnosis as a folder that can be shared, written without harm to what is there."""

import hashlib
import inspect
import json
import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from firstbad.diagnosis import STORED, Diagnosis, words
from firstbad.errors import SetupError
from firstbad.judge.leaves import as_array, children, dtype_name, is_array
from firstbad.records import BUG_SHOWED, MENDED, check_format, json_text
from firstbad.report.privacy import Scrubber
from firstbad.search.stand_ins import is_plain, literals_in, names_in
from firstbad.workbook import unused_folder

INDEX, REPRO, ISSUE = "index.html", "repro.py", "issue.md"
USUAL = (INDEX, REPRO, ISSUE, STORED, MENDED, "values.pt", "values.npz")
VERDICTS = (*BUG_SHOWED, "clean")


def render(template: str, diagnosis: Diagnosis) -> str:
    from firstbad.report import pages

    return pages.render(template, d=diagnosis, words=words)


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
    # A mended file may be in use, and may be the very model that was just judged.
    loses_a_model = MENDED in ours and (folder / MENDED).read_bytes() != files.get(MENDED)
    if loses_a_model or _was_edited(folder, ours, earlier):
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
    files |= shared.mended
    if shared.outcome in BUG_SHOWED and not shared.is_a_loss:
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


# What of a diagnosis is private, and the diagnosis without it.

MOST_ELEMENTS, MOST_VALUES, DEEPEST = 100_000, 300_000, 7
SMALLEST_ID, SHORTEST_TEXT = 1000, 4
REGISTERED = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")  # their names are code


def shareable(diagnosis: Diagnosis) -> Diagnosis:
    """Every file is written from this."""
    culprits, repro, workaround = diagnosis.culprits, diagnosis.repro, diagnosis.workaround
    names = [diagnosis.backend, *diagnosis.versions, *(f"{x.module} {x.ops} {x.code}" for x in culprits)]
    scripts = [repro.script if repro else "", workaround.text if workaround else ""]
    scrubber = Scrubber(vocabulary=" ".join([*names, *scripts]), private=diagnosis.private)
    text, message = scrubber.text, scrubber.message
    return replace(
        diagnosis,
        summary=message(diagnosis.summary),
        detail=message(diagnosis.detail),
        notes=list(map(message, diagnosis.notes)),
        model=text(diagnosis.model),
        settings=scrubber.json(diagnosis.settings),
        error=_coarse(diagnosis.error),
        rounding=_coarse(diagnosis.rounding),
        culprits=[
            replace(
                each,
                module=each.module and text(each.module),
                source=each.source and text(each.source),
                code=text(each.code),
                detail=message(each.detail),
            )
            for each in culprits
        ],
        rows=[{key: _coarse(value) for key, value in row.items()} for row in scrubber.json(diagnosis.rows)],
        repro=repro and replace(repro, script=scrubber.code(repro.script), output=message(repro.output)),
        workaround=workaround
        and replace(
            workaround,
            text=scrubber.code(workaround.text),
            summary=text(workaround.summary),
            error=_coarse(workaround.error),
        ),
    )


def _coarse(error: Any) -> Any:
    """Where a result was zeroed, its error is the value itself."""
    return float(f"{error:.3g}") if isinstance(error, float | np.floating) else error


def private_words(model: Any, backend: Any) -> frozenset[str]:
    """The strings and ids that an exception might quote.

    They are those in a model's inputs and attributes, and in the globals that it and the backend read.
    """
    modules = list(model.model.modules()) if hasattr(model.model, "modules") else []
    own = [each for each in modules if not type(each).__module__.startswith("torch.")]
    functions = {getattr(each.forward, "written_as", type(each).forward) for each in own}
    held = [
        *(each for feed in getattr(model, "feeds", ()) for each in feed.values()),
        *(each for call in getattr(model, "calls", ()) for each in (*call.args, *call.kwargs.values())),
        *(x for each in own for name, x in vars(each).items() if name not in REGISTERED),
        *(x for each in own for x in _of_the_class(each)),
        *(x for each in modules for x in (*each._parameters.values(), *each._buffers.values())),
        *functions,
        getattr(backend, "function", None),
    ]
    values: set[int | str] = set()
    sizes: set[int] = set()
    for value in islice(_reached_from(held), MOST_VALUES):
        if isinstance(value, str | bytes) and len(value) >= SHORTEST_TEXT:
            forms = (
                (value.decode(errors="replace"), repr(value)[2:-1]) if isinstance(value, bytes) else [value]
            )
            values.update(map(str, forms))
        elif isinstance(value, int | np.integer) and abs(int(value)) >= SMALLEST_ID:
            values.add(abs(int(value)))
        elif isinstance(value, _Shape):
            sizes.update(value)
    literals = set().union(*(literals_in(each.__code__) for each in functions if inspect.isfunction(each)))
    return frozenset(str(x) for x in values - literals if not is_plain(x, sizes))


class _Shape(tuple[int, ...]):
    """Sizes are structure, even where an id happens to equal one."""


def _reached_from(values: list[Any]) -> Iterator[Any]:
    """The nearest first."""
    seen = {}  # it holds each object, so that no id is used twice
    for _ in range(DEEPEST):
        yield from values
        inner: list[Any] = []
        for value in values:
            if id(value) not in seen and len(inner) < MOST_VALUES and not isinstance(value, _Shape):
                seen[id(value)] = value
                with suppress(Exception):  # such as a tensor with no data, or a closure's empty cell
                    inner += _parts(value)
        values = inner


def _parts(value: Any) -> list[Any]:
    if is_array(value):
        has_ids = not any(kind in dtype_name(value) for kind in ("complex", "bool", "int8"))
        flat = as_array(value.reshape(-1)[: MOST_ELEMENTS * has_ids])
        if flat.dtype.kind == "f":  # decimals are cut from every message, but a large number may have none
            flat = flat[(abs(flat) >= SMALLEST_ID) & (abs(flat) < 1e15)]
        return [_Shape(map(int, value.shape)), *set(flat.tolist())]
    if isinstance(value, float) and math.isfinite(value):
        return [int(value), round(value)]
    if isinstance(value, PurePath):
        return [str(value), value.name]
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value):
        if "-packages" in value.__code__.co_filename:
            return []
        known = {**value.__globals__, **inspect.getclosurevars(value).nonlocals}
        return [*(value.__defaults__ or ()), *(known[x] for x in names_in(value.__code__) if x in known)]
    is_code = inspect.ismodule(value) or inspect.isclass(value) or hasattr(type(value), "forward")
    return [] if is_code else [*(child for _, child in children(value)), *_of_the_class(value)]


def _of_the_class(value: Any) -> list[Any]:
    """The attributes of the user's own classes. A library's are public."""
    files = {
        kind: getattr(sys.modules.get(kind.__module__), "__file__", "") or "" for kind in type(value).__mro__
    }
    return [
        attribute
        for kind, file in files.items()
        if "-packages" not in file and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
        for name, attribute in vars(kind).items()
        if not (name.startswith("__") or callable(attribute))
    ]
