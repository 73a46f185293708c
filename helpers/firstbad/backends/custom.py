"""The user's own callable, as a backend."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from firstbad.backends.inductor import Inductor
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend
from firstbad.locate.definitions import definitions_of, imports_apart, names_in
from firstbad.locate.expected import Expected
from firstbad.locate.tf32 import UnderTf32

CALLS = {1: "{}(model)", 2: "{}(model, args)", 3: "{}(model, args, kwargs)"}


@dataclass(frozen=True)
class Custom(Backend):
    name = "custom"
    title = "The backend"
    packages = ()
    flattens = True

    function: Callable[..., Any]

    @property
    def _call(self) -> str:
        parameters = list(inspect.signature(self.function).parameters.values())
        if parameters and parameters[0].name in ("gm", "graph_module"):
            return "torch.compile(model, backend={})"
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        count = max(
            1, sum(each.default is each.empty or each.name in ("args", "kwargs") for each in positional)
        )
        if count not in CALLS:
            raise SetupError("A backend takes (model), (model, args) or (model, args, kwargs).")
        return CALLS[count]

    def build(self, model: Any, **given: Any) -> Any:
        names = {"backend": self.function, "model": model, "args": (), "kwargs": {}, **given}
        exec(f"{self._imports}compiled = {self._call.format('backend')}", names)
        if not callable(names["compiled"]) and not hasattr(names["compiled"], "run"):
            kind = type(names["compiled"]).__name__
            raise SetupError(
                f"The backend returned a {kind}. It must return something to call in the model's place."
            )
        return names["compiled"]

    @property
    def _imports(self) -> str:
        return "import torch\n" * self._call.startswith("torch.")

    def recipe(self, dynamic: bool) -> str:
        """For repro.py alone: the callable's source, and as much of what it uses as can be written down."""
        imports, definitions = imports_apart(dict.fromkeys(definitions_of("backend", self.function, set())))
        return "\n\n\n".join(
            ["\n".join(imports), *definitions, f"{self._imports}compiled = {self._call.format('backend')}"]
        )

    def yardstick(self, expected: Expected) -> Expected:
        return UnderTf32.around(expected, needs_evidence=True)  # there may be an engine behind it

    def warm_up(self) -> None:
        """The callable itself may keep what it is given, so only the compiler that it names is warmed."""
        code = getattr(self.function, "__code__", None)
        if self._imports or (code and "compile" in {code.co_name, *names_in(code)}):
            Inductor().warm_up()
