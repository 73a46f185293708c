"""AOTInductor: an exported program, compiled into a package and loaded again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.export import EXPORTS, Export, TorchBackend, export_step
from firstbad.backends.inductor import BROAD, NARROW, check_options, known_options
from firstbad.errors import SetupError
from firstbad.search.contracts import Remedy, Stage, Suspects
from firstbad.search.recipe import Form, Recipe

LAST_STAGE = "code generation"


@dataclass(frozen=True)
class AotInductor(TorchBackend):
    name = "aot-inductor"
    title = "AOTInductor"
    traits = replace(EXPORTS, hides_state=True)

    options: Mapping[str, Any] = field(default_factory=dict)  # Inductor's own

    def recipe(self, form: Form) -> Recipe:
        settings = f", inductor_configs={dict(self.options)}" if self.options else ""
        steps = [export_step(form), f"package = torch._inductor.aoti_compile_and_package(program{settings})"]
        imports = ["import torch", "import torch._inductor"]
        return Recipe("torch._inductor.aoti_load_package(package)", steps, imports, reads=form.names)

    def check(self) -> None:
        import torch

        from firstbad.torch_compat import COMPILE_ARGUMENTS

        if torch.__version__ < "2.6":
            raise SetupError("The backend 'aot-inductor' needs torch 2.6 or newer.")
        for name, value in self.options.items():
            if name in COMPILE_ARGUMENTS or not isinstance(value, int | float | str | None):
                raise SetupError(
                    f"AOTInductor takes Inductor's own options, with plain values. {name!r} is not one."
                )
        check_options(self.options)

    def warm_up(self) -> None:
        Export().warm_up()

    def stages(self) -> Sequence[Stage]:
        return [("tracing", Export(decompose=False)), ("decomposition", Export()), (LAST_STAGE, None)]

    def workarounds(self, suspects: Suspects) -> Iterator[Remedy]:
        for sentence, options in (NARROW | BROAD).items() if suspects.stage == LAST_STAGE else ():
            if known_options(options) and suspects.mended_by(
                variant := replace(self, options={**self.options, **options})
            ):
                yield sentence, variant
        yield (
            "Run the exported program as it is, without the compiler and its speed.",
            Export(decompose=False),
        )


FOR_MODELS = AotInductor
