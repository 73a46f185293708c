"""Build environments in the cache: conda-forge for Python and CPU torch, uv for the rest."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from packaging.requirements import Requirement

from firstbad.errors import SetupError
from firstbad.records import write_json
from firstbad.sweep.environments import (
    KERNEL_NEEDS,
    PYTHONS,
    READY,
    Environment,
    Unresolvable,
    cache_folder,
    digest,
    package_of,
)
from firstbad.sweep.interpreter import Interpreter, variables
from firstbad.sweep.package_index import NO_NETWORK, in_short, uv_pip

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


def _carry_out(plan: "Plan", folder: Path) -> None:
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


# The ways to build an environment: which Python, and whose build of torch. Nothing is installed here.


@dataclass(frozen=True)
class Plan:
    python: str  # its full version
    conda_records: list[Any]  # that Python, and perhaps torch
    requirements: list[str]  # the rest, for uv
    has_wheel: dict[str, bool]  # for every package that they resolve to

    @property
    def source_builds(self) -> int:
        return sum(not each for each in self.has_wheel.values())


def plans(environment: Environment) -> Iterator[Plan]:
    """The best first: the fewest packages to build from source, then a CPU torch, then the newest Python."""
    with_conda_torch = [False] if environment.needs_gpu or environment.torch_from_pypi else [True, False]
    put_off, refusals, is_possible = [], [], False
    for conda_torch, python in product(with_conda_torch, PYTHONS):
        try:
            plan = _plan(environment, python, conda_torch)
        except Unresolvable as refusal:
            refusals.append(refusal)
            continue
        is_possible = True
        if plan.source_builds:
            put_off.append(plan)
        else:
            yield plan
    if not is_possible:
        raise refusals[-1]  # the oldest Python's, which is the least likely to be about the Python
    yield from sorted(put_off, key=lambda plan: plan.source_builds)


def _plan(environment: Environment, python: str, conda_torch: bool) -> Plan:
    records = _solve(python)
    version = _version_in(records, "python")
    wanted = [*environment.requirements_on(version), *KERNEL_NEEDS]
    torch = next(each for each in wanted if package_of(each) == "torch")
    if conda_torch:
        records = _solve(python, f"python =={version}", f"pytorch {Requirement(torch).specifier or '*'} cpu*")
        # Pinned, so that no dependency swaps it for another build.
        wanted[wanted.index(torch)] = f"torch=={_version_in(records, 'pytorch')}"
    return Plan(version, records, wanted, _resolve(wanted, version, without="torch" if conda_torch else ""))


def _version_in(records: list[Any], name: str) -> str:
    return next(str(each.version) for each in records if each.name.normalized == name)


def _solve(python: str, *specs: str) -> list[Any]:
    import rattler
    from rattler.exceptions import GatewayError, InvalidMatchSpecError, SolverError

    gateway = rattler.Gateway(cache_dir=cache_folder() / "downloads" / "conda" / "repodata")
    with_the_gil = f"python_abi {python}.* *_cp{python.replace('.', '')}"
    wanted, machine = [f"python {python}.*", with_the_gil, *specs], rattler.VirtualPackage.detect()
    try:
        return asyncio.run(rattler.solve(["conda-forge"], wanted, gateway, virtual_packages=machine))
    except GatewayError as error:
        raise SetupError(NO_NETWORK.format("conda-forge")) from error
    except (SolverError, InvalidMatchSpecError) as error:
        raise Unresolvable(f"conda-forge has no build of {', '.join(wanted)} for this machine.") from error


def _resolve(requirements: list[str], python: str, without: str) -> dict[str, bool]:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as excluded:
        print(without, file=excluded, flush=True)
        options = ["--python", sys.executable, "--python-version", python, "--format", "pylock.toml"]
        options += ["--excludes", Path(excluded.name).as_uri()]  # uv would split a path at its spaces
        lock = uv_pip("compile", "-", *options, text="\n".join(requirements))
    return {each["name"]: "wheels" in each for each in tomllib.loads(lock)["packages"]}


# Whose build of torch a Python has, and how its Inductor compiles.

SECONDS = 600
# It prints all that it knows after each step, since an old torch or an absent compiler stops it early.
PROBE = """
import json, platform
from importlib import metadata

found = {}

def tell(**facts):
    found.update(facts)
    print(json.dumps(found), flush=True)

installed = metadata.distribution("torch")
if (installed.read_text("INSTALLER") or "").strip() == "conda":
    tell(source="conda-forge")
else:
    tag = installed.version.partition("+")[2]  # PyPI allows none
    tell(source=f"a +{tag} build" if tag else "PyPI")

import torch._dynamo

if not torch._dynamo.is_dynamo_supported():
    tell(fault=f"torch.compile of {torch.__version__} does not run on Python {platform.python_version()}.")
    raise SystemExit

from torch._inductor import cpp_builder, cpu_vec_isa

cpp_builder.get_cpp_compiler()
picked, of_eager = cpu_vec_isa.pick_vec_isa(), torch.backends.cpu.get_cpu_capability()
tell(instruction_set=str(picked) if picked else "none")
if not picked and of_eager.startswith("AVX") and found["source"] == "conda-forge":
    tell(fault=f"Its Inductor uses no vector instructions, though the processor has {of_eager}.")
"""


@dataclass(frozen=True)
class TorchBuild:
    source: str = ""
    instruction_set: str = ""  # empty where Inductor cannot compile at all
    fault: str = ""  # why it would not compile as the user's torch does


def torch_build(environment: Environment, interpreter: Interpreter) -> TorchBuild:
    """Inductor finds its instructions by compiling, which takes seconds, so the answer is kept."""
    kept = cache_folder() / "torch-builds" / f"{interpreter.fingerprint()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return TorchBuild(**json.loads(kept.read_bytes()))
    answer = _probe(environment, interpreter)
    build = TorchBuild(**json.loads(answer))
    if build.instruction_set and not build.fault:
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(answer)
    return build


def _probe(environment: Environment, interpreter: Interpreter) -> str:
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(subprocess.TimeoutExpired):
        cold = {"TORCHINDUCTOR_CACHE_DIR": scratch}
        done = subprocess.run(
            [interpreter.python, "-c", PROBE],
            cwd=scratch,
            env=os.environ | variables(environment, interpreter) | cold,
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        return next((x for x in reversed(done.stdout.splitlines()) if x.startswith('{"source"')), "{}")
    return "{}"
