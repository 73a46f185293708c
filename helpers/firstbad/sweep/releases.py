"""The real releases of a package, and an environment for each."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from firstbad.errors import SetupError
from firstbad.records import Run
from firstbad.sweep.environments import ONNX, PYTHONS, Environment, package_of, parse_requirements
from firstbad.sweep.interpreter import Interpreter
from firstbad.sweep.package_index import listed_releases


def releases_between(package: str, first: str, last: str, base: Environment | None = None) -> list[str]:
    """Oldest first, with both ends: for the user's own Python, or for any that an environment can get."""
    try:
        name, ends = canonicalize_name(package, validate=True), sorted(map(Version, (first, last)))
    except (InvalidVersion, ValueError) as error:
        raise SetupError(f"{error}. Write them like --package torch --from 2.8.0 --to 2.13.0.") from None
    pythons = [Interpreter.at(base.python).version] if base and base.python else PYTHONS
    with ThreadPoolExecutor() as pool:
        known = sorted(set().union(*pool.map(partial(listed_releases, name), pythons)))
    if not known:
        raise SetupError(
            f"The package index lists no release of {package} for Python {' or '.join(pythons)}. "
            "Check the name and the network."
        )
    for end in ends:
        if end not in known:
            near = [*(x for x in known if x < end)][-1:] + [*(x for x in known if x > end)][:1]
            raise SetupError(
                f"{package} {end} is not a release for Python {' or '.join(pythons)}, or was yanked. "
                f"Try {' or '.join(map(str, near))}."
            )
    if ends[0] == ends[1]:
        raise SetupError("--from and --to are the same release. Give two.")
    return [str(each) for each in known if ends[0] <= each <= ends[1]]


def with_release(base: Environment | None, package: str, version: str) -> Environment:
    """`base`, or the workbench, with that release in place of its own."""
    wanted, name = f"{package}=={version}", canonicalize_name(package)
    if base and base.python:
        return Environment(f"{base.name} {wanted}", (wanted,), base.python)
    displaced = ONNX if name in ONNX else {name}
    others = [each for each in base.requirements if package_of(each) not in displaced] if base else []
    return Environment(
        f"{base.name} {wanted}" if base else wanted, parse_requirements("\n".join([*others, wanted]))
    )


def with_pypis_torch(environment: Environment) -> Environment:
    return replace(environment, name=f"{environment.name} with PyPI's torch", torch_from_pypi=True)


def as_evidence(run: Run, package: str, version: str) -> Run:
    """What a run says about that release of that package, which may be nothing."""
    name = canonicalize_name(package)
    imported = run.versions.get(name)
    about = replace(run, package=name, versions={**run.versions, name: version})
    if run.stands_in_for and (not imported or run.real_part.get("release", "").startswith(f"{name} ")):
        reason = (
            run.real_part.get("detail") or f"A stand-in for {run.stands_in_for} says nothing about {name}."
        )
        nothing = Run("skipped", reason, package=name, versions=about.versions)
        return replace(
            nothing, notebook=run.notebook, title=run.title, environment=run.environment, page=run.page
        )
    if imported and Version(Version(imported).base_version).release[:3] != Version(version).release[:3]:
        return replace(
            about, outcome="error", detail=f"The kernel imported {name} {imported}, not {version}."
        )
    return about
