"""The user's own callable, as a backend."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from firstbad.backends.inductor import Inductor, arguments_source
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend
from firstbad.locate.definitions import definitions_of, imports_apart, names_in
from firstbad.locate.expected import Expected
from firstbad.locate.tf32 import UnderTf32

CALLS = {1: "backend(model)", 2: "backend(model, args)", 3: "backend(model, args, kwargs)"}
GRAPH_NAMES = ("gm", "graph_module")


@dataclass(frozen=True)
class Custom(Backend):
    name = "custom"
    title = "The backend"
    packages = ()
    flattens = True

    function: Callable[..., Any]
    options: Mapping[str, Any] = field(
        default_factory=dict
    )  # of torch.compile, if the function is its backend
    came_compiled: bool = False  # the function was found as the backend of a compiled model

    @property
    def takes_graphs(self) -> bool:
        """Is it a backend for torch.compile?"""
        return (
            self.came_compiled or next(iter(inspect.signature(self.function).parameters), "") in GRAPH_NAMES
        )

    @property
    def compiles_each_shape(self) -> bool:
        return self.options.get("dynamic") is False

    @property
    def _objects(self) -> dict[str, Any]:
        return {"backend": self.function, **arguments_source(self.options)[1]}

    @property
    def _call(self) -> str:
        if self.takes_graphs:
            return f"torch.compile(model, backend=backend{arguments_source(self.options)[0]})"
        parameters = list(inspect.signature(self.function).parameters.values())
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        count = max(
            1, sum(each.default is each.empty or each.name in ("args", "kwargs") for each in positional)
        )
        if count not in CALLS:
            raise SetupError("A backend takes (model), (model, args) or (model, args, kwargs).")
        return CALLS[count]

    def build(self, model: Any, **given: Any) -> Any:
        names = {**self._objects, "model": model, "args": (), "kwargs": {}, **given}
        exec(f"{self._imports}compiled = {self._call}", names)
        if not callable(names["compiled"]) and not hasattr(names["compiled"], "run"):
            kind = type(names["compiled"]).__name__
            raise SetupError(
                f"The backend returned a {kind}. It must return something to call in the model's place."
            )
        return names["compiled"]

    @property
    def _imports(self) -> str:
        return "import torch\n" if self.takes_graphs else ""

    def recipe(self, dynamic: bool) -> str:
        """For repro.py alone: the callable's source, and as much of what it uses as can be written down."""
        imports, definitions = imports_apart(
            dict.fromkeys(x for each in self._objects.items() for x in definitions_of(*each, set()))
        )
        return "\n\n\n".join(["\n".join(imports), *definitions, f"{self._imports}compiled = {self._call}"])

    def yardstick(self, expected: Expected) -> Expected:
        return UnderTf32.around(expected, needs_evidence=True)  # there may be an engine behind it

    def warm_up(self) -> None:
        """The callable itself may keep what it is given, so only the compiler that it names is warmed."""
        code = getattr(self.function, "__code__", None)
        if self.takes_graphs:
            Inductor({"backend": "eager"}).warm_up()
        elif code and "compile" in {code.co_name, *names_in(code)}:
            Inductor().warm_up()
