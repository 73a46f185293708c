"""torch.compile, with its default backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from firstbad.backends.warm import TorchBackend
from firstbad.errors import SetupError
from firstbad.locate.backend import Backend, Suspects, module_source

NO_PASSES = ("pattern_matcher", "use_pre_grad_passes", "use_joint_graph_passes", "use_post_grad_passes")
# Switches that change little else.
NARROW = {
    "Turn off Inductor's pattern matching.": {"pattern_matcher": False},
    "Make Inductor round where eager rounds.": {"emulate_precision_casts": True},
}
BROAD = {
    "Keep Inductor from fusing kernels.": {"max_fusion_size": 1},
    "Turn off Inductor's vector instructions.": {"cpp.simdlen": 1},
    "Turn off Inductor's late graph passes.": {"use_post_grad_passes": False},
}


@dataclass(frozen=True)
class Inductor(TorchBackend):
    name = "inductor"
    title = "torch.compile"
    last_stage = "graph pass"
    traces_as = ("compiling",)

    settings: dict[str, Any] = field(default_factory=dict)
    eager_modules: tuple[str, ...] = ()
    with_children: bool = True

    def recipe(self, dynamic: bool) -> str:
        recursive = "" if self.with_children else ", recursive=False"
        forwards = [f"{module_source(name)}.forward" for name in self.eager_modules]
        settings = "".join(f", {key}={value!r}".replace("'", '"') for key, value in self.settings.items())
        lines = [f"{forward} = torch.compiler.disable({forward}{recursive})" for forward in forwards]
        return "\n".join(["import torch", "", *lines, f"compiled = torch.compile(model{settings})"])

    def build(self, model: Any, **given: Any) -> Any:
        from torch._dynamo.utils import counters

        counters.clear()  # for check_ran
        return super().build(model, **given)

    def check_ran(self) -> None:
        from torch._dynamo.utils import counters

        if not counters["stats"]["calls_captured"]:
            raise SetupError(
                "torch.compile compiled nothing, so there is nothing to judge. "
                "Check TORCHDYNAMO_DISABLE, torch.compiler.disable and torch.compiler.set_stance."
            )

    def stages(self) -> Sequence[tuple[str, Backend]]:
        no_passes = _options(dict.fromkeys(NO_PASSES, False))
        return [
            ("tracing", Inductor({"backend": "eager"})),
            ("decomposition", Inductor({"backend": "aot_eager_decomp_partition"})),
            ("code generation", Inductor({"options": no_passes})),
        ]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        def mending(switches: dict[str, Any]) -> Iterator[tuple[str, Backend]]:
            for sentence, options in switches.items():
                if _options(options) and suspects.mended_by(variant := Inductor({"options": options})):
                    yield sentence, variant

        yield from mending(NARROW)
        modules = suspects.modules
        if modules and all(modules):
            yield f"Leave {', '.join(modules)} in eager.", Inductor(eager_modules=modules)
        yield from mending(BROAD)
        if suspects.mended_by(static := Inductor({"dynamic": False})):
            yield "Compile for each shape.", static
        if modules and not all(modules) and suspects.has_children:
            sentence = "Leave the guilty code in eager. The modules that it calls are still compiled."
            yield sentence, Inductor(eager_modules=modules, with_children=False)
        parents = tuple(dict.fromkeys(name.rpartition(".")[0] or name for name in modules))
        if parents != modules and all(parents):
            yield f"Leave {', '.join(parents)} in eager.", Inductor(eager_modules=parents)
        yield "Trace the model, but do without Inductor and its speed.", Inductor({"backend": "aot_eager"})


def _options(wanted: dict[str, Any]) -> dict[str, Any]:
    """Those that this release has."""
    import torch._inductor

    return {key: value for key, value in wanted.items() if key in torch._inductor.list_options()}


FOR_MODELS = Inductor
