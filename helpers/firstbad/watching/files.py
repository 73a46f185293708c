"""A watched program as a folder: one page, and a diagnosis for each model.

NumPy and matplotlib are imported late, since the program may have to set them up first.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from firstbad.diagnosis.result import Diagnosis
from firstbad.errors import SetupError
from firstbad.report.privacy import Scrubber

INDEX, MARK = "index.html", b'<h1 id="watched">'


def render(
    template: str,
    outcome: str,
    diagnoses: Sequence[Diagnosis],
    gaps: Sequence[str],
    links: Sequence[str] = (),
) -> str:
    from firstbad.diagnosis import words
    from firstbad.diagnosis.picture import around_culprits
    from firstbad.report import html

    found = {"outcome": outcome, "diagnoses": diagnoses, "gaps": gaps, "links": links}
    return html.render(template, **found, words=words, around_culprits=around_culprits)


def check_is_free(folder: Path) -> None:
    if (page := folder / INDEX).exists() and MARK not in page.read_bytes():
        raise SetupError(f"{page} is not the page of a watched program. Move it, or choose another folder.")


def save(outcome: str, diagnoses: Sequence[Diagnosis], gaps: Sequence[str], folder: Path) -> Path:
    from firstbad.diagnosis.private import shareable

    check_is_free(folder)
    shared = list(map(shareable, diagnoses))
    names = (
        re.sub(r"[^\w-]+", "", f"{at}-{x.model[:40]}-{x.backend}", flags=re.ASCII)
        for at, x in enumerate(shared, 1)
    )
    pages = [each.save(folder / name) for each, name in zip(diagnoses, names, strict=True)]
    scrubber = Scrubber(private=frozenset().union(*(each.private for each in diagnoses)))
    links = [page.relative_to(folder).as_posix() for page in pages]
    folder.mkdir(parents=True, exist_ok=True)
    page = render("watch_page.html", outcome, shared, list(map(scrubber.message, gaps)), links)
    (folder / INDEX).write_text(page, encoding="utf-8")
    return folder / INDEX
