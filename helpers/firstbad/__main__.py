import os
import sys


def start() -> None:
    # A diagnosis fills fresh memory with the model again and again, and huge pages save a third of its time.
    # glibc reads this setting only as a process starts.
    if sys.argv[1:2] == ["diagnose"] and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        variables = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)
    from firstbad.cli import main

    main(prog_name="firstbad")


if __name__ == "__main__":
    start()
