"""Build environments in the cache: conda-forge for Python and CPU torch, uv for the rest."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from firstbad.errors import SetupError
from firstbad.locate.isolate import end_with_parent
from firstbad.records import write_json
from firstbad.sweep.environments import (
    KERNEL_NEEDS,
    PYTHON,
    READY,
    Environment,
    cache_folder,
    digest,
    package_of,
)

OLDEST_PYTHON = (3, 10)
NO_NETWORK = (
    "{} cannot be reached. Check the network or proxy, then try again; built environments work offline."
)
PROBE = """
import json, sys
from importlib import metadata
found = {each.metadata["Name"]: each.version for each in reversed(list(metadata.distributions()))}
print(json.dumps([sys.version_info[:2], sys.prefix, {name: found[name] for name in found if name}]))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python that is ready to be a kernel."""

    python: Path
    prefix: Path
    packages: dict[str, str]
    overlay: Path | None = None  # set for the user's own Python: what it lacks


def prepare(environment: Environment) -> Interpreter:
    if environment.python:
        return _with_overlay(environment.python, environment.requirements)
    folder = environment.folder
    _build_once(
        folder, lambda: _install(environment), name=environment.name, requirements=environment.requirements
    )
    installed = (each.name.partition("-") for each in folder.glob(f"lib/python{PYTHON}/site-packages/*-info"))
    return Interpreter(folder / "bin" / "python", folder, {name: rest for name, _, rest in installed})


def remove(folder: Path) -> None:
    try:
        with _lock(folder).acquire(timeout=0):
            _erase(folder)
    except Timeout:
        raise SetupError(f"{folder} is being built by another firstbad. Try again when it ends.") from None


def remove_all() -> None:
    for kind in ("envs", "overlays"):
        for folder in filter(Path.is_dir, cache_folder().glob(f"{kind}/*")):
            remove(folder)
    for kind in ("downloads", "results"):
        shutil.rmtree(cache_folder() / kind, ignore_errors=True)


def _lock(folder: Path) -> FileLock:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_suffix(".lock"))


def _erase(folder: Path) -> None:
    (folder / READY).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def _build_once(folder: Path, install: Callable[[], None], **description: object) -> None:
    """Built in place, since a conda environment cannot be moved."""
    try:
        with _lock(folder):
            if (folder / READY).is_file():
                return
            _erase(folder)
            try:
                install()
                write_json(folder / "unfinished.json", **description)
                (folder / "unfinished.json").replace(folder / READY)
            except BaseException:
                _erase(folder)
                raise
    except OSError as error:
        advice = "Free some space, or point FIRSTBAD_CACHE at another folder."
        raise SetupError(f"Cannot build in {cache_folder()} ({error.strerror}). {advice}") from error


def _install(environment: Environment) -> None:
    torch = next(each for each in environment.requirements if package_of(each) == "torch")
    asyncio.run(
        _install_from_conda(None if environment.needs_gpu else Requirement(torch), environment.folder)
    )
    python = environment.folder / "bin" / "python"
    wanted = [*environment.requirements, *KERNEL_NEEDS]
    if version := _probe(python)[1].get("torch"):
        wanted[wanted.index(torch)] = f"torch=={version}"  # no dependency may swap it for another build
    _uv("install", "--python", str(python), *wanted)


async def _install_from_conda(torch: Requirement | None, folder: Path) -> None:
    import rattler
    from rattler.exceptions import GatewayError, InstallerError, InvalidMatchSpecError, SolverError

    downloads = cache_folder() / "downloads" / "conda"
    gateway = rattler.Gateway(cache_dir=downloads / "repodata")

    async def solve(*specs: str) -> list[rattler.RepoDataRecord]:
        wanted = [f"python {PYTHON}.*", *specs]
        return await rattler.solve(
            ["conda-forge"], wanted, gateway, virtual_packages=rattler.VirtualPackage.detect()
        )

    try:
        try:
            records = await (solve(f"pytorch {torch.specifier or '*'} cpu*") if torch else solve())
        except (SolverError, InvalidMatchSpecError):
            records = await solve()  # conda-forge has no such CPU build, so torch comes from PyPI
        await rattler.install(records, folder, cache_dir=downloads / "packages", show_progress=False)
    except GatewayError as error:
        raise SetupError(NO_NETWORK.format("conda-forge")) from error
    except (InstallerError, SolverError) as error:
        advice = "Check the network and the free disk space, then try again."
        raise SetupError(f"The install from conda-forge failed: {_short(str(error))} {advice}") from error


def _uv(command: str, *arguments: str, text: str = "") -> str:
    from uv import find_uv_bin

    cache = ["--cache-dir", str(cache_folder() / "downloads" / "uv")]
    done = subprocess.run(
        [find_uv_bin(), "pip", command, "--quiet", "--color=never", *cache, *arguments],
        input=text,
        capture_output=True,
        text=True,
        preexec_fn=end_with_parent,  # or it would go on writing after its lock is gone
        cwd=cache_folder(),  # away from any project's own uv settings
    )
    if done.returncode == 0:
        return done.stdout
    if re.search("Failed to fetch|error sending request|network was disabled", " ".join(done.stderr.split())):
        raise SetupError(NO_NETWORK.format("The package index"))
    if missing := re.search(r"there is no version of ([\w.-]+)(\S+)", " ".join(done.stderr.split())):
        advice = f"`pip index versions {missing[1]}` lists those that do."
        raise SetupError(f"The release {missing[1]}{missing[2]} does not exist. {advice}")
    raise SetupError(f"The install failed: {_short(done.stderr)} Check the requirements.")


def _short(message: str) -> str:
    words = " ".join(re.sub(r"[×╰─▶├│]|\w+://\S+", " ", message).split())  # an address may hold a password
    return words[:400].rstrip(".") + "."


def _probe(python: Path) -> tuple[Path, dict[str, str]]:
    """A Python's prefix and its packages."""
    try:
        with tempfile.TemporaryDirectory() as nowhere:
            command = [str(python), "-B", "-c", PROBE]
            variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
            answer = subprocess.check_output(
                command, cwd=nowhere, env=variables, stderr=subprocess.DEVNULL, timeout=120
            )
        version, prefix, packages = json.loads(answer.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        version = ()
    if tuple(version) < OLDEST_PYTHON:
        raise SetupError(f"{python} is not a working Python 3.10 or newer. Give the path of one that is.")
    return Path(prefix), {canonicalize_name(name): version for name, version in packages.items()}


def _with_overlay(python: Path, requirements: tuple[str, ...]) -> Interpreter:
    """`requirements` take the place of the user's own releases, for a bisection."""
    prefix, present = _probe(python)
    overlay = (
        cache_folder() / "overlays" / digest(str(python), KERNEL_NEEDS, sorted(present.items()), requirements)
    )

    def install() -> None:
        overlay.mkdir()
        wanted = [*(name for name in KERNEL_NEEDS if name not in present), *requirements]
        if not wanted:
            return
        # Resolve around what is there and add only the rest, so that none of the user's packages is hidden.
        pins = [f"{name}=={version.partition('+')[0]}" for name, version in present.items()]
        plan = overlay / "plan.txt"
        plan.write_text("\n".join(pins))  # uv keeps to the pins in its output file wherever it can
        (overlay / "constraints.txt").write_text("" if requirements else "\n".join(pins))
        options = ["--constraints", (overlay / "constraints.txt").as_uri(), "--no-header", "--no-annotate"]
        _uv(
            "compile",
            "-",
            "--python",
            str(python),
            *options,
            "--output-file",
            str(plan),
            text="\n".join(wanted),
        )
        if added := [line for line in plan.read_text().split() if line.partition("+")[0] not in pins]:
            _uv(
                "install",
                "--python",
                str(python),
                "--target",
                str(overlay),
                "--no-deps",
                "--compile-bytecode",
                *added,
            )

    _build_once(overlay, install)
    return Interpreter(python, prefix, present | dict.fromkeys(requirements, "overlay"), overlay)
