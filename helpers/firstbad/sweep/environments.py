"""What an ENV means: a name in environments.toml, a list of requirements, or somebody's Python."""

import hashlib
import json
import os
import re
import shutil
import sys
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from firstbad import workbook
from firstbad.errors import SetupError, unknown

PYTHONS = ("3.15", "3.14", "3.13", "3.12")  # an environment gets the first that its releases have builds for
ONNX = {"onnx", "onnxscript", "onnxruntime"}
ALWAYS_PRESENT = {"torch", "transformers", *ONNX}
# What the helpers import there. tqdm warns without ipywidgets.
KERNEL_NEEDS = (
    "click", "cloudpickle", "filelock", "ipykernel", "ipywidgets", "jinja2", "matplotlib", "msgspec", "numpy",
    "pandas", "safetensors", "wrapt",
)  # fmt: skip
READY = "firstbad-environment.json"  # written last, so a folder without it is half-built


class Unresolvable(SetupError):
    """No set of releases meets the requirements on one Python. Another Python may do."""


def cache_folder() -> Path:
    return Path(os.environ.get("FIRSTBAD_CACHE") or platformdirs.user_cache_dir("firstbad")).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def package_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


@dataclass(frozen=True)
class Environment:
    name: str
    requirements: tuple[str, ...] = ()
    python: Path | None = None  # the user's own, which is never altered
    torch_from_pypi: bool = False  # even where conda-forge, or the user's Python, has that release

    def requirements_on(self, python: str) -> list[str]:
        """Those whose markers hold on that full version of Python."""
        place = {"python_version": python.rpartition(".")[0], "python_full_version": python}
        place["implementation_version"] = python
        held = [
            x for x in self.requirements if not (marker := Requirement(x).marker) or marker.evaluate(place)
        ]
        _refuse_repeats(held)
        if absent := ALWAYS_PRESENT - set(map(package_of, held)):
            raise Unresolvable(f"The markers leave no release of {min(absent)} for Python {python}.")
        return held

    @property
    def needs_gpu(self) -> bool:
        """These cannot even build an engine without one, and they come with PyPI's CUDA build of torch."""
        return any(
            re.match(r"(torch-tensorrt.*|tensorrt(-cu\d+)?)$", package_of(x)) for x in self.requirements
        )

    @property
    def folder(self) -> Path:
        """Named by the requirements, so two spellings of one environment share an install."""
        return cache_folder() / "envs" / digest(KERNEL_NEEDS, sorted(self.requirements), self.torch_from_pypi)

    @property
    def is_built(self) -> bool:
        """In the cache, which a Python of the user's never is."""
        return (self.folder / READY).is_file()

    @property
    def slug(self) -> str:
        """The name, as part of a file's name or a kernel's."""
        if re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,70}", self.name):
            return self.name
        words = f"python {self.python.parent.parent.name}" if self.python else self.name
        return f"{re.sub(r'[^a-z0-9.]+', '-', words.lower())[:60].strip('-.')}-{digest(self.name)[:6]}"


WORKBENCH = Environment("workbench", python=Path(sys.executable))  # the Python that runs firstbad


def built() -> Iterator[Environment]:
    for marker in sorted(cache_folder().glob(f"envs/*/{READY}")):
        stored = json.loads(marker.read_bytes())
        from_pypi = stored.get("torch_from_pypi", False)
        environment = Environment(stored["name"], tuple(stored["requirements"]), torch_from_pypi=from_pypi)
        if environment.is_built:
            yield environment


def _requirements_in(text: str) -> Iterator[str]:
    """One to a line as in a requirements file, or several with spaces or commas between them."""
    for commented in text.lstrip("\ufeff").splitlines():
        line = re.sub(r"(^|\s)#.*", "", commented)
        if ";" in line or " @ " in line:
            yield line.strip()
        else:
            tight = re.sub(r"\s*(===?|[<>!~]=?)\s*", r"\1", line.strip())
            yield from filter(None, re.split(r"\s*,\s*(?=[A-Za-z]|$)(?![^\[]*\])|\s+", tight))


def _refuse_repeats(requirements: Iterable[str]) -> None:
    for package, count in Counter(map(package_of, requirements)).items():
        if count > 1:
            raise SetupError(f"The requirements name {package} twice. Give each release its own environment.")


def parse_requirements(text: str) -> tuple[str, ...]:
    """Requirements as people type them, with the workbench's torch, transformers and ONNX unless named.

    A marker on Python's version is kept, since the environment's Python is chosen only when it is built.
    """
    lines = []
    for word in _requirements_in(text):
        try:
            requirement = Requirement(word)
        except InvalidRequirement:
            raise SetupError(f"{word!r} is not a requirement. Write it like torch==2.10.0.") from None
        if requirement.marker and not re.search(
            r"(python|implementation)\w*_version", str(requirement.marker)
        ):
            if not requirement.marker.evaluate():
                continue
            requirement.marker = None
        lines.append(str(requirement))
    _refuse_repeats(each for each in lines if not Requirement(each).marker)
    asked = set(map(package_of, lines))
    pins = [Requirement(line) for line in metadata.requires("firstbad") or ()]
    defaults = {
        pin.name: f"{pin.name}{pin.specifier}" for pin in pins if pin.name in ALWAYS_PRESENT and pin.specifier
    }
    if ONNX & asked:  # they depend on each other, so the rest must be free to fit
        defaults |= {name: name for name in ONNX}
    if any("tensorrt" in name for name in asked):
        defaults["polygraphy"] = "polygraphy"  # it runs the engines
    if "tensorrt-rtx" in asked:
        defaults["nvidia-cuda-runtime"] = "nvidia-cuda-runtime"  # a CPU build of torch brings none
    if any(name.startswith("torch-tensorrt") for name in asked):
        defaults["torch"] = "torch"  # each release pins its own
    return (*(default for name, default in defaults.items() if name not in asked), *lines)


@dataclass(frozen=True)
class Catalogue:
    environments: dict[str, Environment]
    sets: dict[str, list[str]]

    @classmethod
    def load(cls) -> "Catalogue":
        path = workbook.root() / workbook.ENVIRONMENTS
        try:
            return cls._parse(tomllib.loads(workbook.read_text(path)))
        except (OSError, ValueError, SetupError) as error:
            raise SetupError(f"{path}: {str(error).rstrip('.')}. Mend the file, then try again.") from error

    @classmethod
    def _parse(cls, data: dict[str, Any]) -> "Catalogue":
        for table, content in data.items():
            if table not in ("sets", "environments") or not isinstance(content, dict):
                raise unknown("table", table, ["sets", "environments"])
        environments = {WORKBENCH.name: WORKBENCH}
        for name, entry in data.get("environments", {}).items():
            match entry:
                case {"requirements": str(text), **rest} if not rest:
                    environments[name] = Environment(name, parse_requirements(text))
                case {"requirements": list(lines), **rest} if not rest:
                    environments[name] = Environment(name, parse_requirements("\n".join(map(str, lines))))
                case _:
                    form = '"NAME" = { requirements = "torch==2.10.0" }'
                    raise ValueError(f"environment {name!r} must have the form {form}, with NAME in quotes")
        for name, members in data.get("sets", {}).items():
            if not isinstance(members, list) or not members:
                raise ValueError(f"set {name!r} must be a list of one or more environments")
            for member in map(str, members):
                if member not in environments:
                    raise unknown("environment", member, environments, f"Set {name!r} names it.")
        return cls(environments, data.get("sets", {}))


def resolve(texts: Iterable[str]) -> list[Environment]:
    """The environments that `--env` values stand for, each once. With none, the default set."""
    catalogue = Catalogue.load()
    found = [each for text in list(texts) or ["default"] for each in _resolve_one(text.strip(), catalogue)]
    return list(dict.fromkeys(found))


def _resolve_one(text: str, catalogue: Catalogue) -> list[Environment]:
    if text in catalogue.environments:
        return [catalogue.environments[text]]
    if text in catalogue.sets:
        return [catalogue.environments[name] for name in catalogue.sets[text]]
    path = os.path.expanduser(text)  # noqa: PTH111  Path would drop the ./ of ./python
    if path.lower().endswith((".txt", ".in")):
        try:
            if not any(_requirements_in(listed := workbook.read_text(Path(path)))):
                raise ValueError("it names none.")
            return [Environment(Path(path).name, parse_requirements(listed))]
        except (OSError, ValueError, SetupError) as error:
            raise SetupError(f"{text} cannot be read as requirements: {error}") from error
    python = shutil.which(f"{path}/bin/python") or shutil.which(path)
    if text and python and (os.sep in text or Path(python).name.startswith("python")):
        # Not resolved: a virtual environment's Python is a link to another one.
        return [Environment(text, python=Path(python).absolute())]
    if re.search("[=<>]", text):
        return [
            Environment(" ".join(_requirements_in(text)) if "\n" in text else text, parse_requirements(text))
        ]
    if earlier := [each for each in built() if each.name == text]:
        return earlier[:1]  # named in another workbook
    if os.sep in text:
        raise SetupError(
            f"{text} is not a Python that can be run. Give the path of one, like .venv/bin/python."
        )
    advice = 'Or give requirements, like "torch==2.10.0", or the path of a Python.'
    raise unknown("environment", text, [*catalogue.sets, *catalogue.environments], advice)
