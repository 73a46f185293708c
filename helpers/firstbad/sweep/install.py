"""Build environments in the cache: conda-forge for Python and CPU torch, uv for the rest."""

import asyncio
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from firstbad.errors import SetupError
from firstbad.records import write_json
from firstbad.sweep.environments import KERNEL_NEEDS, READY, Environment, cache_folder, digest
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.package_index import in_short, uv_pip
from firstbad.sweep.plans import Plan, plans
from firstbad.sweep.torch_build import torch_build

# Every process of an environment with conda-forge's torch runs this first, a repro.py among them.
SITECUSTOMIZE = '''"""Written by firstbad, so that Inductor compiles here as it does with PyPI's torch."""

import ctypes
import os
import sys

os.environ["CONDA_PREFIX"] = sys.prefix  # Inductor looks for headers there
# PyPI's libtorch holds SLEEF. Here it is a library of its own, and no vectorised kernel loads without it.
if os.path.exists(sleef := os.path.join(sys.prefix, "lib", "libsleef.so")):
    ctypes.CDLL(sleef, ctypes.RTLD_GLOBAL)
'''


def prepare(environment: Environment) -> Interpreter:
    if environment.python:
        return _with_overlay(Interpreter.at(environment.python), environment)
    described = {name: getattr(environment, name) for name in ("name", "requirements", "torch_from_pypi")}
    _build_once(environment.folder, lambda: _install(environment), **described)
    return _built_in(environment.folder)


def _built_in(folder: Path) -> Interpreter:
    """Read from the names of its files, which is far quicker than asking it."""
    version = next((x.name.split("-")[1] for x in folder.glob("conda-meta/python-3*.json")), "")
    installed = (each.name.partition("-") for each in folder.glob("lib/python3.*/site-packages/*-info"))
    return Interpreter(
        folder / "bin" / "python", version, folder, {name: rest for name, _, rest in installed}
    )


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
    for kind in ("downloads", "results", "torch-builds"):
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
    """By the first plan that gives a torch which compiles as it should."""
    fault = ""
    for plan in plans(environment):
        _carry_out(plan, environment.folder)
        fault = torch_build(environment, _built_in(environment.folder)).fault
        if not fault:
            return
        _erase(environment.folder)
    raise SetupError(f"No build of {environment.name} can be used. {fault}")


def _carry_out(plan: Plan, folder: Path) -> None:
    import rattler
    from rattler.exceptions import InstallerError

    downloads = cache_folder() / "downloads" / "conda" / "packages"
    try:
        asyncio.run(rattler.install(plan.conda_records, folder, cache_dir=downloads, show_progress=False))
    except InstallerError as error:
        advice = "Check the network and the free disk space, then try again."
        raise SetupError(f"The install from conda-forge failed: {in_short(str(error))} {advice}") from error
    for torch in folder.glob("lib/python3.*/site-packages/torch"):
        torch.with_name("sitecustomize.py").write_text(SITECUSTOMIZE)
    uv_pip("install", "--python", str(folder / "bin" / "python"), *plan.requirements)


def _with_overlay(own: Interpreter, environment: Environment) -> Interpreter:
    """The environment's requirements take the place of the user's own releases, for a bisection."""
    requirements, kept = environment.requirements, dict(own.packages)
    if environment.torch_from_pypi:
        kept.pop("torch", None)
    overlay = (
        cache_folder()
        / "overlays"
        / digest(str(own.python), KERNEL_NEEDS, sorted(kept.items()), requirements)
    )

    def install() -> None:
        overlay.mkdir()
        wanted = [*(name for name in KERNEL_NEEDS if name not in kept), *requirements]
        if not wanted:
            return
        # Resolve around what is there and add only the rest, so that none of the user's packages is hidden.
        pins = [f"{name}=={version.partition('+')[0]}" for name, version in kept.items()]
        plan, python = overlay / "plan.txt", ["--python", str(own.python)]
        plan.write_text("\n".join(pins))  # uv keeps to the pins in its output file wherever it can
        (overlay / "constraints.txt").write_text("" if requirements else "\n".join(pins))
        options = ["--constraints", (overlay / "constraints.txt").as_uri(), "--no-header", "--no-annotate"]
        uv_pip("compile", "-", *python, *options, "--output-file", str(plan), text="\n".join(wanted))
        if added := [line for line in plan.read_text().split() if line.partition("+")[0] not in pins]:
            uv_pip("install", *python, "--target", str(overlay), "--no-deps", "--compile-bytecode", *added)

    _build_once(overlay, install)
    return replace(own, packages=kept | dict.fromkeys(requirements, "overlay"), overlay=overlay)
