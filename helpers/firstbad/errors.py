"""The one error that is shown without a traceback."""

import difflib
from collections.abc import Iterable

NO_COMPILER = (
    "torch.compile needs a C++ compiler, and none was found. "
    "Install one (`apt install g++`, or `xcode-select --install` on macOS), or point CXX at yours."
)


class SetupError(Exception):
    """The input or the machine is at fault, not the model. The message names the cause and the next step."""


def unknown(kind: str, name: str, known: Iterable[str], advice: str = "") -> SetupError:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listing = f" Choose from: {', '.join(choices)}." if choices else ""
    return SetupError(f"There is no {kind} {name!r}.{guess}{listing} {advice}".strip())
