"""The backend for a model that comes compiled: torch.compile, with the settings that the user gave it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from firstbad.backends.custom import Custom
from firstbad.backends.inductor import Inductor, check_options, compile_arguments
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class CompiledParts(Backend):
    """Some modules, each with its own settings. It gives the verdict, and a search goes on with `whole`."""

    name = Inductor.name
    title = Inductor.title

    parts: Mapping[str, Settings]
    options: Settings

    def build(self, model: Any, **given: Any) -> Any:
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
