"""The user's own backend: a callable, or the settings of a model that comes compiled."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.inductor import Inductor, arguments_source, check_options
from firstbad.errors import SetupError
from firstbad.judge.expected import Expected, UnderTf32
from firstbad.search.contracts import Backend, Traits
from firstbad.search.recipe import Form, Recipe
from firstbad.search.stand_ins import names_in

INPUTS = ("args", "kwargs")
GRAPH_NAMES = ("gm", "graph_module")


@dataclass(frozen=True)
class Custom(Backend):
    name = "custom"
    title = "The backend"
    traits = Traits(flattens=True, can_train=True)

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

    def needs(self) -> list[str]:
        return []

    def recipe(self, form: Form) -> Recipe:
        arguments, objects = arguments_source(self.options) if self.takes_graphs else ("", {})
        objects = {"backend": self.function, **objects}
        if self.takes_graphs:
            return Recipe(f"torch.compile(model, backend=backend{arguments})", objects=objects)
        parameters = list(inspect.signature(self.function).parameters.values())
        positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        count = sum(each.default is each.empty or each.name in INPUTS for each in positional)
        if count > 1 + len(INPUTS):
            raise SetupError("A backend takes (model), (model, args) or (model, args, kwargs).")
        reads = INPUTS[: max(count - 1, 0)]
        return Recipe(f"backend({', '.join(['model', *reads])})", imports=(), reads=reads, objects=objects)

    def build(self, model: Any, **inputs: Any) -> Any:
        compiled = super().build(model, **{"args": (), **inputs})
        if not callable(compiled) and not hasattr(compiled, "run"):
            advice = "It must return something to call in the model's place."
            raise SetupError(f"The backend returned a {type(compiled).__name__}. {advice}")
        return compiled

    def yardstick(self, expected: Expected) -> Expected:
        return UnderTf32.around(expected, needs_evidence=True)  # there may be an engine behind it

    def warm_up(self) -> None:
        """The callable itself may keep what it is given, so only the compiler that it names is warmed."""
        code = getattr(self.function, "__code__", None)
        if self.takes_graphs:
            Inductor({"backend": "eager"}).warm_up()
        elif code and "compile" in {code.co_name, *names_in(code)}:
            Inductor().warm_up()


# The backend for a model that comes compiled: torch.compile, with the settings that the user gave it.

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class CompiledParts(Backend):
    """Some modules, each with its own settings. It gives the verdict, and a search goes on with `whole`."""

    name = Inductor.name
    title = Inductor.title
    traits = Traits(can_train=True)

    parts: Mapping[str, Settings]
    options: Settings

    def build(self, model: Any, **given: Any) -> Any:
        from firstbad.torch_compat import compile_arguments

        for name, settings in self.parts.items():
            model.get_submodule(name).compile(**compile_arguments({**settings, **self.options}))
        return model

    @property
    def compiles_each_shape(self) -> bool:
        return self.whole.compiles_each_shape

    @property
    def whole(self) -> Backend:
        return _compiling({**next(iter(self.parts.values()), {}), **self.options})

    def warm_up(self) -> None:
        self.whole.warm_up()


def with_the_models_settings(
    backend: Backend, compiled_with: Mapping[str, Settings], is_named: bool
) -> tuple[Backend, list[str]]:
    """The backend to judge, and notes on what became of those settings. `options` overrule them."""
    own, parts = compiled_with.get(""), ", ".join([name for name in compiled_with if name][:4])
    dropped = (
        [f"The model came compiled. It is judged on {backend.name!r} without that."] if compiled_with else []
    )
    if isinstance(backend, Custom) and backend.takes_graphs:
        tracing = {name: x for name, x in (own or {}).items() if name in ("dynamic", "fullgraph")}
        return _compiling({**tracing, **backend.options, "backend": backend.function}), dropped
    if isinstance(backend, Custom) and backend.options:
        raise SetupError("Only a backend for torch.compile, whose first parameter is `gm`, takes `options`.")
    if not isinstance(backend, Inductor):
        return backend, dropped
    if parts and own is None and not is_named:
        in_parts = CompiledParts(compiled_with, backend.options)
        check_options({**next(iter(compiled_with.values())), **backend.options})
        advice = 'To compile the whole, give backend="inductor".'
        return in_parts, [f"Only the modules that came compiled are compiled here, such as {parts}. {advice}"]
    notes = [] if own is None else [f"The model came compiled, and is judged so: {in_words(own)}."]
    if parts:
        notes.append(
            f"The whole model is compiled as one, without the settings of its modules, such as {parts}."
        )
    chosen = _compiling({**(own or {}), **backend.options})
    return replace(backend, options=chosen.options) if isinstance(chosen, Inductor) else chosen, notes


def _compiling(options: Settings) -> Backend:
    if options:
        check_options(options)
    if callable(function := options.get("backend")):
        return Custom(
            function, {name: x for name, x in options.items() if name != "backend"}, came_compiled=True
        )
    return Inductor(options)


def in_words(options: Settings) -> str:
    def word(value: Any) -> str:
        return (
            str(value)
            if isinstance(value, int | float | str)
            else getattr(value, "__name__", type(value).__name__)
        )

    return ", ".join(f"{name}={word(x)}" for name, x in options.items()) or "default settings"
