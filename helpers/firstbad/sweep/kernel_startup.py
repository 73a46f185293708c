"""Runs first in each kernel of a sweep. It lists the files that the notebook reads or imports.

A stored result is reused only while those are unchanged.
"""


def _list_files_read() -> None:
    import os
    import sys

    listing = os.open(os.environ["FIRSTBAD_READ"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    seen: set[object] = set()

    def note(event: str, args: tuple) -> None:
        if event == "exec":
            path = getattr(args[0], "co_filename", None)
        elif event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            path = args[0]
        else:
            return
        if isinstance(path, str | os.PathLike) and (path := os.path.abspath(path)) not in seen:  # noqa: PTH100
            seen.add(path)
            os.write(listing, os.fsencode(path) + b"\0")

    sys.addaudithook(note)


_list_files_read()
