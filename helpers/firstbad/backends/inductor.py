"""torch.compile, with its default backend."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from firstbad.backends.export import TorchBackend
from firstbad.errors import SetupError, unknown
from firstbad.search.contracts import Remedy, Stage, Suspects, Traits
from firstbad.search.recipe import Form, Recipe, module_source

NO_CACHE = {"fx_graph_cache": False}  # AOTAutograd's cache is built on this one, and goes with it
LAST_STAGES = {"inductor": "cache", "eager": "tracing", "aot_eager": "decomposition"}
PARTITIONER = "custom_partitioner_fn"  # from torch 2.9
NO_PASSES = ("pattern_matcher", "use_pre_grad_passes", "use_joint_graph_passes", "use_post_grad_passes")
# Switches that change little else.
NARROW: dict[str, dict[str, Any]] = {
    "Turn off Inductor's pattern matching.": {"pattern_matcher": False},
    "Make Inductor round where eager rounds.": {"emulate_precision_casts": True},
}
BROAD: dict[str, dict[str, Any]] = {
    "Keep Inductor from fusing kernels.": {"max_fusion_size": 1},
    "Turn off Inductor's vector instructions.": {"cpp.simdlen": 1},
    "Turn off Inductor's late graph passes.": {"use_post_grad_passes": False},
}


@dataclass(frozen=True)
class Inductor(TorchBackend):
    name = "inductor"
    title = "torch.compile"
    traits = Traits(traces_as=("compiling",), can_train=True)

    options: Mapping[str, Any] = field(default_factory=dict)
    eager_modules: tuple[str, ...] = ()
    with_children: bool = True
    trains: bool = False
    recomputes: bool = True  # the partitioner may compute a forward value again in the backward pass

    @property
    def compiler(self) -> str:
        return self.options.get("backend", "inductor")

    def recipe(self, form: Form) -> Recipe:
        recursive = "" if self.with_children else ", recursive=False"
        forwards = [f"{module_source(name)}.forward" for name in self.eager_modules]
        steps = [f"{forward} = torch.compiler.disable({forward}{recursive})" for forward in forwards]
        arguments, objects = arguments_source(self.options)
        if self.recomputes:
            return Recipe(f"torch.compile(model{arguments})", steps, objects=objects)
        from firstbad.backends.snippets import saving_all

        arguments, objects = arguments_source({**self.options, PARTITIONER: saving_all})
        del objects[PARTITIONER]
        steps.append(f"{PARTITIONER} = saving_all()")
        return Recipe(f"torch.compile(model{arguments})", steps, helpers=[saving_all], objects=objects)

    def _with(self, options: Mapping[str, Any]) -> "Inductor":
        return replace(self, options={**self.options, **options})

    def _handing_to(self, compiler: str) -> "Inductor":
        """The same tracing, and another backend, which would not know this one's options."""
        tracing = {name: x for name, x in self.options.items() if name in ("dynamic", "fullgraph")}
        return Inductor({"backend": compiler, **tracing})

    @property
    def _can_save_all(self) -> bool:
        return self.trains and PARTITIONER not in self.options and bool(known_options({PARTITIONER: None}))

    def stages(self) -> Sequence[Stage]:
        last = LAST_STAGES.get(self.compiler, f"the backend {self.compiler}"), None
        if self.compiler != "inductor":
            return [last] if self.compiler == "eager" else [("tracing", self._handing_to("eager")), last]
        plain = self._with(NO_CACHE | known_options(dict.fromkeys(NO_PASSES, False)))
        generating: list[Stage] = [("code generation", plain)]
        if self._can_save_all:
            generating = [("code generation", replace(plain, recomputes=False)), ("recomputation", plain)]
        return [
            ("tracing", self._handing_to("eager")),
            *([("autograd", self._handing_to("aot_eager"))] if self.trains else []),
            ("decomposition", self._handing_to("aot_eager_decomp_partition")),
            *generating,
            ("graph pass", self._with(NO_CACHE)),
            last,
        ]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        def mending(switches: dict[str, Any]) -> Iterator[Remedy]:
            for sentence, options in switches.items() if self.compiler == "inductor" else ():
                if known_options(options) and suspects.mended_by(variant := self._with(options)):
                    yield sentence, variant

        # A module that is left in eager breaks the graph.
        in_pieces = replace(
            self, options={name: x for name, x in self.options.items() if name != "fullgraph"}
        )
        if suspects.stage == "cache":
            yield "Turn off the caches of compiled graphs.", self._with(NO_CACHE)
        if suspects.stage == "recomputation":
            yield (
                "Save what the backward pass needs, and compute nothing twice.",
                replace(self, recomputes=False),
            )
        if self.options.get("fullgraph") and suspects.stage == "tracing" and suspects.mended_by(in_pieces):
            yield "Allow graph breaks: leave out fullgraph.", in_pieces
        if suspects.stage != "tracing":
            yield from mending(NARROW)
        modules = suspects.modules
        if modules and all(modules):
            yield f"Leave {', '.join(modules)} in eager.", replace(in_pieces, eager_modules=modules)
        if suspects.stage != "tracing":
            yield from mending(BROAD)
        if not self.compiles_each_shape and suspects.mended_by(static := self._with({"dynamic": False})):
            yield "Compile for each shape.", static
        if modules and not all(modules) and suspects.has_children:
            sentence = "Leave the guilty code in eager. The modules that it calls are still compiled."
            yield sentence, replace(in_pieces, eager_modules=modules, with_children=False)
        parents = tuple(dict.fromkeys(name.rpartition(".")[0] or name for name in modules))
        if parents != modules and all(parents):
            yield f"Leave {', '.join(parents)} in eager.", replace(in_pieces, eager_modules=parents)
        if self.compiler not in ("eager", "aot_eager"):
            yield "Trace the model, but do without its compiler and its speed.", self._handing_to("aot_eager")


def arguments_source(options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Those keywords as code, and the objects that it reads by name, such as a graph pass of the user's."""
    from firstbad.torch_compat import compile_arguments

    objects: dict[str, Any] = {}

    def source(name: str, value: Any) -> str:
        if name == "options":
            return "{" + ", ".join(f'"{key}": {source(key, x)}' for key, x in value.items()) + "}"
        with suppress(ValueError, SyntaxError):
            if ast.literal_eval(text := repr(value).replace("'", '"')) == value:
                return text
        objects[name := name.replace(".", "_")] = value
        return name

    return "".join(f", {name}={source(name, x)}" for name, x in compile_arguments(options).items()), objects


def check_options(options: Mapping[str, Any]) -> None:
    """A setting that torch.compile refuses is bad input, and no crash of the compiler."""
    import torch

    from firstbad.torch_compat import COMPILE_ARGUMENTS, compile_arguments, inductor_modes, inductor_options

    for name in ("dynamic", "fullgraph"):
        if not isinstance(options.get(name), bool | None):
            raise SetupError(f"The option {name!r} is true or false, not {options[name]!r}.")
    if options.get("backend", "inductor") == "inductor":
        known, modes = [*COMPILE_ARGUMENTS, *inductor_options()], inductor_modes()
        if strange := [name for name in options if name not in known]:
            advice = f"Give {', '.join(COMPILE_ARGUMENTS)}, or a name in torch._inductor.list_options()."
            raise unknown("option", strange[0], get_close_matches(strange[0], known), advice)
        if (options.get("mode") or "default") not in modes:
            raise unknown("mode", str(options["mode"]), modes)
    try:
        torch.compile(lambda: None, **compile_arguments(options))
    except Exception as error:
        raise SetupError(f"torch.compile refuses these options: {str(error).splitlines()[0]}") from error


def known_options(wanted: dict[str, Any]) -> dict[str, Any]:
    """Those that this release has."""
    from firstbad.torch_compat import inductor_options

    return {key: value for key, value in wanted.items() if key in inductor_options()}


FOR_MODELS = Inductor
