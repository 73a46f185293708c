"""Take the user's folders and name out of what gets shared."""

import getpass
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from firstbad import workbook

ANSI = r"\x1b\[[\d;]*m"
# Their values are firstbad's or Jupyter's own words, or encoded pictures.
UNTOUCHED = {"outcome", "evidence", "cell_type", "output_type", "id", "name", "image/png", "image/jpeg"}


class Scrubber:
    def __init__(self, folders: Mapping[Path, str] | None = None, vocabulary: str = "") -> None:
        """`folders` gives more paths to hide. A user name found in `vocabulary` is hidden in paths only."""
        known = {
            Path(tempfile.gettempdir()): "$TMPDIR",
            Path.cwd(): ".",
            Path(sys.prefix): "$PYTHON",
            Path(sys.base_prefix): "$PYTHON",
            workbook.PACKAGE: "firstbad",
            Path.home(): "~",
            **(folders or {}),
        }
        self._names = {str(form): name for path, name in known.items() for form in (path, path.resolve())}
        longest_first = sorted((path for path in self._names if len(path) > 1), key=len, reverse=True)
        self._folders = re.compile(
            f"({ANSI}|(?<![\\w.>~/-]))({'|'.join(map(re.escape, longest_first))})(?![\\w-])"
        )
        user = re.escape(getpass.getuser())
        # "root" and "max" are words too, and replacing those would garble the text.
        is_word = len(user) < 5 or re.search(user, vocabulary, re.IGNORECASE)
        word = rf"(?<![^\W_]){user}(?![^\W_])"
        self._user = re.compile(word)
        self._places = re.compile(r"(?<![^\s'\"<>])[^\s'\"<>/@]*[/@][^\s'\"<>]*" if is_word else r".+")

    def text(self, text: str) -> str:
        text = self._folders.sub(lambda found: found[1] + self._names[found[2]], text)
        if not self._user.search(text):
            return text
        return self._places.sub(lambda found: self._user.sub("USER", found[0]), text)

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in UNTOUCHED else self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value
