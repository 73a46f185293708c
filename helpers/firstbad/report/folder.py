"""Put a finished report in its folder, without harming what is there."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from firstbad.errors import SetupError
from firstbad.records import Run, read_results, write_json
from firstbad.report.pages import index_page
from firstbad.workbook import unused_folder

RESULTS, INDEX = "results.json", "index.html"


def files_of(runs: Iterable[Run]) -> list[str]:
    pages = [Path(run.page) for run in runs if run.page]
    return [*(page.with_suffix(kind).name for page in pages for kind in (".html", ".ipynb")), INDEX, RESULTS]


def earlier_files(out: Path) -> list[str]:
    if not (out / RESULTS).exists():
        return []
    try:
        return [name for name in files_of(read_results(out / RESULTS)) if (out / name).is_file()]
    except SetupError as error:
        raise SetupError(f"{error} Choose another --out.") from error


def check_writable(out: Path, names: Iterable[str]) -> None:
    """Refuse before any work is done."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise SetupError(f"Cannot write to {out} ({error.strerror}). Choose another --out.") from error
    ours = earlier_files(out)
    for name in (*names, INDEX):
        if (out / name).exists() and name not in ours:
            raise SetupError(
                f"{out / name} is not part of a firstbad report. Move it, or choose another --out."
            )


def publish(runs: Sequence[Run], staged: Path, out: Path) -> Path | None:
    """Replace the report in `out`. If a run failed, the earlier report is kept, in the folder returned."""
    (staged / INDEX).write_text(index_page(runs), encoding="utf-8")
    write_json(staged / RESULTS, runs=[run.to_json() for run in runs])
    names, earlier = files_of(runs), earlier_files(out)
    kept = None
    if earlier and any(run.outcome == "error" for run in runs):
        kept = unused_folder(out, "earlier")
        kept.mkdir()
        for name in earlier:
            shutil.copy2(out / name, kept / name)
    # Everything is on the destination's disk before anything is replaced, in case that disk fills up.
    with tempfile.TemporaryDirectory(dir=out, prefix=".incoming-") as incoming:
        for copy in [Path(shutil.copy(staged / name, incoming)) for name in names]:
            copy.replace(out / copy.name)
    for name in set(earlier) - set(names):
        (out / name).unlink()
    return kept
