"""Take the user's folders, name, secrets and data out of what gets shared."""

import getpass
import io
import os
import re
import sys
import tempfile
import tokenize
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from firstbad import workbook

ANSI = r"\x1b\[[\d;]*m"
# Their values are firstbad's or Jupyter's own words, or encoded pictures.
UNTOUCHED = {"outcome", "evidence", "cell_type", "output_type", "id", "name", "image/png", "image/jpeg"}
HIDDEN = "…"
SECRET_NAME = re.compile(
    r"(?<![a-z])(\w*token|secrets?|\w*key|pass(word|wd)?|credentials?|auth)(?![a-z])", re.I
)
SHORTEST_SECRET = 6
ANY_HOME = re.compile(r"(?<![\w.~/-])(/home/|/Users/|[A-Z]:[\\/]+Users[\\/]+)[^\\/\s'\"<>:]+")
LOGIN_IN_URL = re.compile(r"(?<=://)[^\s/@'\"]+(?=@)")
PRINTED_ARRAY = re.compile(r"\b(tensor|array)\((\[[^()]*(\)|$)|[-\d][^()]*\))")
PRECISE_NUMBER = re.compile(r"(?<![\w.])\d+\.\d+(e[-+]?\d+)?(?!\w|\.\d)")


class Scrubber:
    def __init__(
        self,
        folders: Mapping[Path, str] | None = None,
        vocabulary: str = "",
        private: Iterable[str] | None = None,
    ) -> None:
        """`folders` gives more paths to hide. A user name found in `vocabulary` is hidden in paths only.

        `private` are words of the user's data. With it, even empty, every environment variable is hidden,
        and not only those whose names mark a secret: a sweep's own arguments are often among the others.
        """
        known = {
            Path(tempfile.gettempdir()): "$TMPDIR",
            Path.cwd(): ".",
            Path(sys.prefix): "$PYTHON",
            Path(sys.base_prefix): "$PYTHON",
            workbook.PACKAGE: "firstbad",
            Path("/").joinpath(os.path.expanduser("~")): "~",  # noqa: PTH111  Path.home() may raise
            **(folders or {}),
        }
        self._names = {str(form): name for path, name in known.items() for form in (path, path.resolve())}
        longest_first = sorted((path for path in self._names if len(path) > 1), key=len, reverse=True)
        self._folders = re.compile(
            f"({ANSI}|(?<![\\w.>~/-]))({'|'.join(map(re.escape, longest_first))})(?![\\w-])"
        )
        user = re.escape(_user_name())
        # "root" and "max" are words too, and replacing those would garble the text.
        is_word = len(user) < 5 or re.search(user, vocabulary, re.IGNORECASE)
        self._user = re.compile(rf"(?<![^\W_]){user}(?![^\W_])" if user else "(?!)")
        self._places = re.compile(r"(?<![^\s'\"<>])[^\s'\"<>/@]*[/@][^\s'\"<>]*" if is_word else r".+")
        variables = _environment(private is not None, vocabulary)
        self._paths = {value: name for value, name in variables.items() if value.startswith("/")}
        self._secrets = {value: name for value, name in variables.items() if value not in self._paths}
        self._private = {form: HIDDEN for word in private or () for form in (word, repr(word)[1:-1])}

    def text(self, text: str) -> str:
        text = LOGIN_IN_URL.sub(HIDDEN, _replaced(text, self._secrets))
        text = self._folders.sub(lambda found: found[1] + self._names[found[2]], text)
        text = _replaced(ANY_HOME.sub("~", text), self._paths)
        if not self._user.search(text):
            return text
        return self._places.sub(lambda found: self._user.sub("USER", found[0]), text)

    def message(self, text: str) -> str:
        """For what may quote an exception, which may quote the user's data."""
        text = PRINTED_ARRAY.sub(rf"\1({HIDDEN})", _replaced(text, self._private, cut_short=True))
        return PRECISE_NUMBER.sub(_rounded, self.text(text))

    def code(self, source: str) -> str:
        """Only its strings and comments change, so that it still runs."""
        starts = [0, *accumulate(map(len, io.StringIO(source)))]
        try:
            tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
        except (tokenize.TokenError, SyntaxError):
            return self.text(source)
        for token in reversed(tokens):
            if token.type in (tokenize.STRING, tokenize.COMMENT, tokenize.FSTRING_MIDDLE):
                start, end = (starts[line - 1] + column for line, column in (token.start, token.end))
                source = source[:start] + self.text(source[start:end]) + source[end:]
        return source

    def json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in UNTOUCHED else self.json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.json(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # a container's user often has no entry in passwd
        return ""


def _environment(whole: bool, vocabulary: str) -> dict[str, str]:
    """Each value to hide, with what to write in its place."""
    found = {}
    for name, value in os.environ.items():
        is_a_word = re.fullmatch(r"[A-Za-z_.:-]+\d{0,2}", value) and value.lower() in vocabulary.lower()
        is_a_release = re.match(r"\d+\.\d", value) and re.search("VERSION|RELEASE|ARCH", name)
        is_ours = name in ("USER", "LOGNAME", "USERNAME") or name.startswith("FIRSTBAD")
        is_hidden = SECRET_NAME.search(name) or (whole and not (is_a_word or is_a_release or is_ours))
        if is_hidden and len(value) >= SHORTEST_SECRET:
            found[value] = f"${name}"
    return found


def _replaced(text: str, names: Mapping[str, str], cut_short: bool = False) -> str:
    """With `cut_short`, a long word is known by its start too, since messages get cut."""
    lower = text.lower()
    for word in sorted(names, key=len, reverse=True):
        start = word.partition("\n")[0][:24] if cut_short else word
        start = start if len(start) >= SHORTEST_SECRET else word
        if start.lower() in lower:
            edge = r"\d" if word.isdigit() else r"[^\W_]"
            before = rf"(?<!{edge})(?<!\.py:)" if len(word) < 12 else ""
            after = rf"(?!{edge})" if len(word) < 12 else ""
            pattern = re.escape(word) + after + ("" if start == word else f"|{re.escape(start)}[^'\"]*")
            text = re.sub(f"{before}(?:{pattern})", names[word].replace("\\", ""), text, flags=re.IGNORECASE)
    return text


def _rounded(number: re.Match[str]) -> str:
    """firstbad's own figures have three digits at most, and a release such as 10.13 has four."""
    digits = number[0].partition("e")[0].replace(".", "").strip("0")
    return (
        number[0] if len(digits) <= 3 or re.fullmatch(r"\d\d\.\d\d", number[0]) else f"{float(number[0]):.2g}"
    )
