"""Set up .venv with the workbench, on the Python that .python-version names. make runs this.

It starts on whichever Python the machine has, so it needs only the standard library.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

VENV = Path(".venv").absolute()
PYTHON = VENV / "bin" / "python"
DOWNLOADED = VENV / "conda-python"  # where the machine lacks the right one; it goes when .venv goes
LOG = VENV / "install.log"
FROM_CONDA_FORGE = """
import asyncio, sys
import rattler

version, folder, cache = sys.argv[1:]
specs = [f"python {version}.*", f"python_abi {version}.* *_cp{version.replace('.', '')}"]  # with the GIL
gateway, machine = rattler.Gateway(cache_dir=f"{cache}/repodata"), rattler.VirtualPackage.detect()
records = asyncio.run(rattler.solve(["conda-forge"], specs, gateway, virtual_packages=machine))
asyncio.run(rattler.install(records, folder, cache_dir=f"{cache}/packages", show_progress=False))
"""
# The first that matches is the cause. With no network, pip too ends in "No matching distribution".
CAUSES = {
    r"No space left on device|Disk quota exceeded": "The disk is full. Free some space.",
    r"CERTIFICATE_VERIFY_FAILED": "The index's certificate is not trusted. Point PIP_CERT at your own.",
    r"(?s)Retrying \(Retry\(total=0.*from versions: none": "The index cannot be reached. Check the network.",
    r"ReadTimeoutError:|GatewayError|error sending request": "A download failed. Check the network.",
    r"No matching distribution found for (\S+)": "The index has no build of {} for this Python and machine.",
    r"ResolutionImpossible": "The pins in pyproject.toml conflict.",
    r"Failed (?:building wheel for|to build) '?([\w.-]+)": "{} has no wheel here, and did not compile.",
    r"ensurepip is not": "This Python cannot make environments. On Debian, install python3-venv.",
}


def cause_in(log: str) -> str:
    for pattern, cause in CAUSES.items():
        if found := re.search(pattern, log):
            return cause.format(*found.groups())
    return log.strip().rpartition("\n")[2]


def run(goal: str, *command: object) -> None:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    said = done.stdout.decode(errors="replace")
    if done.returncode:
        try:
            LOG.write_text(said)
            where = f"The full log is {LOG}."
        except OSError:
            where = said
        sys.exit(f"Could not {goal}. {cause_in(said)}\n{where}")


def is_version(python: object, version: str) -> bool:
    """Also false for a Python that cannot make a .venv, and for a link to one that is gone."""
    check = f"import ensurepip, sys; sys.exit('%d.%d' % sys.version_info[:2] != {version!r})"
    try:
        return subprocess.run([str(python), "-c", check], capture_output=True).returncode == 0
    except OSError:
        return False


def download_python(version: str) -> Path:
    print(f"Getting Python {version} from conda-forge ...", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        run("prepare to get Python", sys.executable, "-m", "venv", scratch)
        python = Path(scratch, "bin", "python")
        run("install py-rattler", python, "-m", "pip", "install", "py-rattler")
        run(f"get Python {version}", python, "-c", FROM_CONDA_FORGE, version, DOWNLOADED, scratch)
    return DOWNLOADED / "bin" / "python"


def make_venv(version: str) -> None:
    if VENV.is_symlink():
        VENV.unlink()
    elif VENV.exists():
        print(f"Replacing .venv, which is not a working Python {version} ...", flush=True)
        shutil.rmtree(VENV)
    VENV.mkdir()
    at_hand = (each for each in (Path(sys.executable), f"python{version}") if is_version(each, version))
    run("create .venv", next(at_hand, None) or download_python(version), "-m", "venv", VENV)


def main() -> None:
    version = Path(".python-version").read_text().strip()
    if not (is_version(PYTHON, version) and (VENV / "bin" / "pip").exists()):
        if Path(sys.prefix) == VENV:  # .venv is active, and is about to go
            base = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
            os.execv(base, [str(base), __file__])
        make_venv(version)
    print("Installing the workbench into .venv ...", flush=True)
    run("install the workbench", PYTHON, "-m", "pip", "install", "--editable", ".[workbench]")


if __name__ == "__main__":
    main()
