"""AOTInductor: an exported program, compiled into a package and loaded again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from firstbad.backends.export import Export, TorchBackend, export_call
from firstbad.backends.inductor import ARGUMENTS, BROAD, NARROW, check_options, known_options
from firstbad.errors import SetupError
from firstbad.search.contracts import Backend, Suspects


@dataclass(frozen=True)
class AotInductor(TorchBackend):
    name = "aot-inductor"
    title = "AOTInductor"
    last_stage = "code generation"
    hides_state = True

    options: Mapping[str, Any] = field(default_factory=dict)  # Inductor's own

    def recipe(self, dynamic: bool) -> str:
        settings = f", inductor_configs={dict(self.options)}" if self.options else ""
        lines = [
            f"program = {export_call(dynamic)}",
            f"package = torch._inductor.aoti_compile_and_package(program{settings})",
            "compiled = torch._inductor.aoti_load_package(package)",
        ]
        return "\n".join(["import torch", "import torch._inductor", "", *lines])

    def check(self) -> None:
        import torch._inductor

        if not hasattr(torch._inductor, "aoti_load_package"):
            raise SetupError("The backend 'aot-inductor' needs torch 2.6 or newer.")
        for name, value in self.options.items():
            if name in ARGUMENTS or not isinstance(value, int | float | str | None):
                raise SetupError(
                    f"AOTInductor takes Inductor's own options, with plain values. {name!r} is not one."
                )
        check_options(self.options)

    def warm_up(self) -> None:
        Export().warm_up()

    def stages(self) -> Sequence[tuple[str, Backend]]:
        return [("tracing", Export(decompose=False)), ("decomposition", Export())]

    def workarounds(self, suspects: Suspects) -> Iterator[tuple[str, Backend]]:
        for sentence, options in (NARROW | BROAD).items() if suspects.stage == self.last_stage else ():
            if known_options(options) and suspects.mended_by(
                variant := replace(self, options={**self.options, **options})
            ):
                yield sentence, variant
        yield (
            "Run the exported program as it is, without the compiler and its speed.",
            Export(decompose=False),
        )


FOR_MODELS = AotInductor
