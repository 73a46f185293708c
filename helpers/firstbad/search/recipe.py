"""A recipe: the few lines of Python that turn `model` into `compiled`.

The same lines are run in each trial, written into repro.py and shown as a workaround. So what the user pastes
is what was proven.
"""

import ast
import inspect
import json
import keyword
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

from firstbad.search.stand_ins import Definition, Import, definitions_of, written

ENGINES = "firstbad.engines"


@dataclass(frozen=True)
class Form:
    """What the inputs are like, which decides what a recipe passes on."""

    is_dynamic: bool = False
    has_keywords: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return ("args", *["kwargs"][: self.has_keywords], *["dynamic_shapes"][: self.is_dynamic])

    @property
    def arguments(self) -> str:
        """As torch's exporters take them."""
        return ", ".join(["model, args", *(f"{name}={name}" for name in self.names[1:])])


@dataclass(frozen=True)
class Recipe:
    result: str  # an expression
    steps: Sequence[str] = ()  # the statements before it
    imports: Sequence[str] = ("import torch",)
    helpers: Sequence[Any] = ()  # functions or classes to copy, or their source
    # Its inputs beside `model`: `args`, `kwargs`, `dynamic_shapes`, or `calls`, which has each (args, kwargs)
    # that will follow or, for an .onnx file, each feed.
    reads: Sequence[str] = ()
    objects: Mapping[str, Any] = field(default_factory=dict)  # the user's own, by the names that it uses

    def run(self, model: Any, **inputs: Any) -> Any:
        names = {**self.objects, "model": model, **{name: inputs[name] for name in self.reads}}
        exec(self._text(list(self._own_definitions())), names)
        return names["compiled"]

    def text(self) -> str:
        """Whole, with the source of the user's objects."""
        return self._text(self.definitions())

    def definitions(self) -> list[Definition]:
        seen = {"torch"} if "import torch" in self.imports else set()
        users = (x for each in self.objects.items() for x in definitions_of(*each, seen))
        return [*self._own_definitions(), *users]

    def standing_alone(self) -> list[Definition]:
        """For repro.py, which cannot import firstbad."""
        return [x for each in self.definitions() for x in _without_firstbad(each)]

    def as_a_function(self, signature: str, inputs: Mapping[str, str]) -> str:
        """`inputs` has the code for those that are no parameter."""
        lines = [f"{name} = {inputs[name]}" for name in self.reads if name in inputs]
        body = "\n".join([*lines, *self.steps, f"return {self.result}"])
        return f"def {signature}:\n{textwrap.indent(body, '    ')}"

    def _own_definitions(self) -> Iterator[Definition]:
        yield from map(Import, self.imports)
        for each in self.helpers:
            if not isinstance(each, str):
                yield Import("from typing import Any")
            yield each if isinstance(each, str) else inspect.getsource(each).strip()

    def _text(self, definitions: Sequence[Definition]) -> str:
        imports, defined = written(definitions, {})
        last = [] if self.result == "compiled" else [f"compiled = {self.result}"]
        pieces = ["\n".join(in_order(imports)), *defined, "\n".join([*self.steps, *last])]
        return ("\n\n\n" if defined else "\n\n").join(filter(None, pieces))


def in_order(imports: Sequence[str]) -> list[str]:
    return sorted(set(imports), key=lambda line: (line.startswith("from"), line))


def _without_firstbad(definition: Definition) -> Iterator[Definition]:
    """The whole of a file of `engines`, in place of an import from it."""
    statement = ast.parse(definition).body[0] if isinstance(definition, Import) else None
    package, _, name = (getattr(statement, "module", None) or "").rpartition(".")
    if package != ENGINES:
        yield definition
        return
    source = resources.files(ENGINES).joinpath(f"{name}.py").read_text(encoding="utf-8")
    imports = [x for x in ast.parse(source).body if isinstance(x, ast.Import | ast.ImportFrom)]
    for each in imports:
        yield from _without_firstbad(Import(ast.unparse(each)))
    yield "\n".join(source.splitlines()[imports[-1].end_lineno :]).strip()


def module_source(name: str) -> str:
    """The expression for a module of `model`."""
    parts = name.split(".") if name else []
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        return ".".join(["model", *parts])
    return f"model.get_submodule({json.dumps(name, ensure_ascii=False)})"
