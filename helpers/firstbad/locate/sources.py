"""Source lines, as exporters store them and as users should see them."""

import os
import re
from pathlib import Path


def frames_in(trace: str) -> list[tuple[str, int, str]]:
    """The file, line and code of each frame of a printed stack."""
    frames = re.findall(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n +(?!File ")([^\n]*))?', trace)
    return [(file, int(line), code.strip()) for file, line, code in frames]


def user_line(trace: str) -> tuple[str | None, str]:
    """The innermost `file:line` of a printed stack that is outside torch, and the code there."""
    frames = frames_in(trace)
    outside = [
        frame for frame in frames if not re.search(r"-packages/torch/|/firstbad/\w+/\w+\.py|^<", frame[0])
    ]
    if not frames:
        return None, ""
    file, line, code = (outside or frames)[-1]
    return f"{file}:{line}", code


def shorten(source: str) -> str:
    """Relative to the installed packages, the current folder or home, so that it names no user."""
    if installed := re.search(r"/(?:site|dist)-packages/(.+)", source):
        return installed[1]
    if cell := re.search(r"/ipykernel_\d+/\d+\.py(:\d+)$", source):
        return f"<notebook cell>{cell[1]}"
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  Path.home() raises for a user who has none
    for folder, prefix in ((Path.cwd(), ""), (home, "~/")):
        if folder != folder.parent and Path(source).is_relative_to(folder):
            return prefix + str(Path(source).relative_to(folder))
    return source
