"""The user's package index. pip lists its releases and uv installs them, both by pip's configuration."""

import ast
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from firstbad.errors import SetupError
from firstbad.records import Run
from firstbad.sweep.environments import (
    ONNX,
    PYTHONS,
    Environment,
    Unresolvable,
    cache_folder,
    package_of,
    parse_requirements,
)
from firstbad.sweep.interpreter import Interpreter
from firstbad.workers import end_with_parent

NO_NETWORK = (
    "{} cannot be reached. Check the network or proxy, then try again; built environments work offline."
)
# pip's settings, and the variables that say the same to uv. In an argument, others could read a password.
UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "HTTPS_PROXY",
}


def _pip(*arguments: str, **variables: str) -> str:
    command = [sys.executable, "-m", "pip", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True).stdout


@cache
def pip_settings() -> dict[str, str]:
    """Where `pip install` would look, by its files and variables."""
    listed, settings = _pip("config", "list"), {}
    if uvs_own := os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        settings["index-url"] = uvs_own
    for section in ("global", "install", ":env:"):  # a later one wins
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.MULTILINE):
            if name in (*UV_VARIABLES, "no-index"):
                settings[name] = ast.literal_eval(value).strip()
    return settings


def listed_releases(package: str, python: str) -> set[Version]:
    """Those that can be installed on that version of Python, without yanked ones and pre-releases."""
    variables = {f"PIP_{name.upper().replace('-', '_')}": value for name, value in pip_settings().items()}
    answer = _pip("index", "versions", package, "--python-version", python, "--retries=1", **variables)
    listed = re.search("Available versions: (.*)", answer)
    return {Version(Version(each).public) for each in listed[1].split(", ")} if listed else set()


def _uv_variables() -> dict[str, str]:
    settings = dict(pip_settings())
    links = settings.get("find-links", "").split()
    folders = [Path(each).expanduser().absolute() for each in links if "://" not in each]
    # pip passes over a folder that is not there, and uv would stop at it.
    links = [*(each for each in links if "://" in each), *(str(each) for each in folders if each.exists())]
    settings["find-links"] = ",".join(links)
    settings |= {x: " ".join(settings.get(x, "").split()) for x in ("extra-index-url", "trusted-host")}
    variables = {UV_VARIABLES[name]: settings[name] for name in UV_VARIABLES if settings.get(name)}
    if settings["extra-index-url"]:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip does: every index may hold a release
    # Without this, TensorRT 10.7 and others declare no libraries or bindings, and run a pip of their own.
    return variables | {"NVIDIA_TENSORRT_DISABLE_INTERNAL_PIP": "1"}


def uv_pip(command: str, *arguments: str, text: str = "") -> str:
    from uv import find_uv_bin

    options = ["--quiet", "--color=never", "--cache-dir", str(cache_folder() / "downloads" / "pypi")]
    if pip_settings().get("no-index", "").lower() in ("1", "true", "yes", "on"):
        options.append("--no-index")
    cache_folder().mkdir(parents=True, exist_ok=True)
    done = subprocess.run(
        [find_uv_bin(), "pip", command, *options, *arguments],
        input=text,
        capture_output=True,
        text=True,
        env=os.environ | _uv_variables(),
        preexec_fn=end_with_parent,  # or it would go on writing after its lock is gone
        cwd=cache_folder(),  # away from any project's own uv settings
    )
    if done.returncode == 0:
        return done.stdout
    said = " ".join(done.stderr.split())
    if re.search("Failed to fetch|error sending request|network was disabled", said):
        raise SetupError(NO_NETWORK.format("The package index"))
    if missing := re.search(r"there is no version of ([\w.-]+)(\S+)", said):
        advice = f"`pip index versions {missing[1]}` lists those that do."
        raise Unresolvable(f"The release {missing[1]}{missing[2]} does not exist. {advice}")
    kind = Unresolvable if "No solution found" in said else SetupError
    raise kind(f"The install failed: {in_short(said)} Check the requirements.")


def in_short(message: str) -> str:
    words = " ".join(re.sub(r"[×╰─▶├│]|\w+://\S+", " ", message).split())  # an address may hold a password
    return words[:400].rstrip(".") + "."


# The real releases of a package, and an environment for each.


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
