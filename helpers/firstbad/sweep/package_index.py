"""The user's package index. pip lists its releases and uv installs them, both by pip's configuration."""

import ast
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from packaging.version import Version

from firstbad.errors import SetupError
from firstbad.locate.isolate import end_with_parent
from firstbad.sweep.environments import Unresolvable, cache_folder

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
