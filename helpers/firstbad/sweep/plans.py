"""The ways to build an environment: which Python, and whose build of torch. Nothing is installed here."""

import asyncio
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from firstbad.errors import SetupError
from firstbad.sweep.environments import (
    KERNEL_NEEDS,
    PYTHONS,
    Environment,
    Unresolvable,
    cache_folder,
    package_of,
)
from firstbad.sweep.package_index import NO_NETWORK, uv_pip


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
