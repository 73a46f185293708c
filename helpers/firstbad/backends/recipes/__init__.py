"""Code that backends paste into their recipes. It is read as text, so it cannot import firstbad."""

from importlib import resources


def source(name: str) -> str:
    """The file without its docstring."""
    return (
        resources.files(__name__)
        .joinpath(f"{name}.py")
        .read_text(encoding="utf-8")
        .split('"""', 2)[2]
        .strip()
    )
