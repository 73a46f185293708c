"""repro.py for a torch program: the same source that the search built, with seeded values."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from firstbad.judge.leaves import as_array
from firstbad.judge.outcomes import Verdict
from firstbad.judge.tolerances import Check
from firstbad.search.contracts import Backend, Draft, Node
from firstbad.search.recipe import Form, Recipe
from firstbad.search.repro import SEEDS, render_script
from firstbad.search.stand_ins import (
    Definition,
    definitions_of,
    number_source,
    sendable,
    sketch,
    withheld_in,
    written,
)
from firstbad.subjects.torch.gradients import backward
from firstbad.subjects.torch.problem import Call, Mode, TorchProblem
from firstbad.subjects.torch.program import Program, Speller, stand_in_for
from firstbad.subjects.torch.tape import nested_leaves
from firstbad.torch_compat import custom_op_kernels
from firstbad.torch_settings import changed_settings

VALUES_FILE = "values.pt"
LOAD = f'torch.load(Path(__file__).with_name("{VALUES_FILE}"), weights_only=True)'
Values = Sequence[dict[str, torch.Tensor]]  # for each call


@dataclass(frozen=True)
class Writer:
    backend: Backend
    nodes: Sequence[Node]
    mode: Mode
    dynamic: list[list[int]]  # the dimensions of each input
    writes: bool  # are those to inputs and buffers compared?
    definitions: Sequence[Definition] = ()  # of the user's, for the top of the script
    objects: Mapping[str, Any] = field(default_factory=dict)  # the same, for a trial in this process
    is_users_code: bool = False

    @property
    def recipe(self) -> Recipe:
        return self.backend.recipe(Form(any(self.dynamic)))

    @property
    def withheld(self) -> dict[str, Any]:
        return withheld_in([*self.recipe.standing_alone(), *self.definitions])

    def draft(self, model: str, real: dict[str, Any], private: Any = ()) -> Draft:
        """`model` is source that defines `make`, and `real` has the user's values that it reads."""
        script = partial(self._script, model, real, private)
        return Draft(partial(self._problem, model, real), script, partial(_save, real) if real else None)

    def _problem(self, model: str, real: dict[str, Any]) -> TorchProblem:
        names = {
            "__name__": "repro",
            "torch": torch,
            "F": torch.nn.functional,
            **self.objects,
            "stored": real,
        }
        exec(model.replace(LOAD, "stored"), names)
        module, calls = names["make"]()
        calls = [Call(args) for args in calls]
        return TorchProblem(module, calls, None, self.backend.traits.stateless, self.mode)

    def _script(self, model: str, real: dict[str, Any], private: Any, trial: Verdict, check: Check) -> str:
        made = self._problem(model, real)
        loads = {name: f'{LOAD}["{name}"]' for name in sendable(self.withheld) if name in real}
        imports, helpers = written(self.recipe.standing_alone(), loads)
        imports += ["import torch", "from torch.utils._pytree import tree_leaves"]
        imports += ["from typing import Any"] if self.mode.gradients else []
        imports += ["import torch.nn.functional as F"] if "F." in model else []
        own_imports, own = written(self.definitions, loads)
        setting_imports, settings = changed_settings()
        return render_script(
            "torch.jinja",
            trial,
            [*check.tolerances, check.of_side_effects] if self.writes else check.tolerances,
            self.backend,
            self.nodes,
            imports=imports + own_imports + setting_imports,
            private=[x for x in nested_leaves([self.withheld, private]) if isinstance(x, str)],
            model="\n\n\n".join(filter(None, ["\n".join(settings), *own, model])),
            build="\n\n\n".join([*helpers, _build_source(self.recipe, self.dynamic)]),
            on_a_gpu=any(x.is_cuda for x in (*made.calls[0].tensors().values(), *made.model.parameters())),
            example=next(at for at, call in enumerate(made.calls) if call is made.example()),
            writes=self.writes,
            is_seeded=self.mode.is_seeded,
            backward=inspect.getsource(backward).strip() if self.mode.gradients else "",
            values_file=VALUES_FILE if real else None,
            is_users_code=self.is_users_code,
        )


def drafts(
    program: Program,
    values: Values,
    dynamic: dict[str, list[int]],
    backend: Backend,
    nodes: Sequence[Node],
    writes: bool,
    mode: Mode,
) -> Iterator[Draft]:
    kernels = _custom_ops(nodes)
    kernels += [x for each in program.objects.items() for x in definitions_of(*each, {"torch"})]
    writer = Writer(backend, nodes, mode, list(dynamic.values()), writes, kernels, program.objects)
    globals_ = sendable(writer.withheld)

    def draft(seed: int, real: dict[str, Any]) -> Draft:
        return writer.draft(_model_source(program, values, dynamic, seed, real), real, program.withheld)

    for seed in range(SEEDS):
        yield draft(seed, {})
        if globals_:  # the trial has the real ones, so only the script can show that it needs them
            yield draft(seed, globals_)
    inputs = {
        _key(name, at, program): each[name] for at, each in enumerate(values) for name in program.inputs
    }
    held = {_key(name, 0, program): values[0][name] for name in program.held}
    # Give away as little as possible: each kind of value alone, and only then all.
    kinds = list(filter(None, [program.withheld, inputs, held]))
    for real in [*kinds, program.withheld | inputs | held] if len(kinds) > 1 else kinds:
        yield draft(0, {key: _detached(value) for key, value in real.items()} | globals_)


def _detached(value: Any) -> Any:
    return value.detach().cpu().contiguous().clone() if isinstance(value, torch.Tensor) else value


def _custom_ops(nodes: Sequence[Node]) -> list[Definition]:
    """The user's own operations, without which the script cannot run."""
    pieces: list[Definition] = []
    seen = {"torch"}
    for name in dict.fromkeys(op for node in nodes for op in node.lowered):
        for kernel in custom_op_kernels(name):
            seen.discard(kernel.__name__)  # fake kernels are often all named _
            pieces += definitions_of(kernel.__name__, kernel, seen)
    return pieces


def _save(real: dict[str, Any], folder: Path) -> str:
    torch.save(real, folder / VALUES_FILE)
    return VALUES_FILE


def _key(name: str, call: int, program: Program) -> str:
    return (program.inputs | program.held)[name] + (f"_call{call}" if call else "")


def _model_source(
    program: Program, values: Values, dynamic: dict[str, list[int]], seed: int, real: dict[str, Any]
) -> str:
    def make(name: str, call: int) -> str:
        key, tensor = _key(name, call, program), values[call][name]
        source = tensor_source(tensor, f'real("{key}")' if key in real else None, seed)
        needs_grad = tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)
        return f"{source}.requires_grad_()" if needs_grad else source

    lines = [f"def real(name):\n    return {LOAD}[name].clone()\n\n"] if real else []
    lines += [f'{name} = {LOAD}["{name}"]\n' for name in program.withheld if name in real]
    lines.append("class Repro(torch.nn.Module):")
    if program.held:
        lines += ["    def __init__(self):", "        super().__init__()"]
        for name, attribute in program.held.items():
            if isinstance(values[0][name], torch.nn.Parameter):
                grad = "" if values[0][name].requires_grad else ", requires_grad=False"
                lines.append(f"        self.{attribute} = torch.nn.Parameter({make(name, 0)}{grad})")
            else:
                lines.append(f'        self.register_buffer("{attribute}", {make(name, 0)})')
        lines.append("")
    forward = _with_stand_ins(program, seed, real).replace(
        "    pass\n", "    pass  # the model branches on this value\n"
    )
    lines += [textwrap.indent(forward, "    "), "", "def make():", f"    torch.manual_seed({seed})"]
    calls = []
    for call in range(len(values)):
        for name in program.inputs:
            lines.append(f"    {_key(name, call, program)} = {make(name, call)}")
            lines += [
                f"    torch._dynamo.maybe_mark_dynamic({_key(name, call, program)}, {dim})"
                for dim in dynamic[name]
            ]
        keys = [_key(name, call, program) for name in program.inputs]
        calls.append(f"({', '.join(keys)}{',' * (len(keys) == 1)})")
    return "\n".join([*lines, f"    return Repro().eval(), [{', '.join(calls)}]"])


def _with_stand_ins(program: Program, seed: int, real: dict[str, Any]) -> str:
    forward, speller = program.forward, Speller(str)
    for name in program.withheld.keys() - real.keys():
        text = speller.literal(stand_in_for(program.withheld[name], seed))
        forward = re.sub(rf"\b{name}\b", text, forward)
    return ast.unparse(ast.parse(forward)) + "\n"


def _build_source(recipe: Recipe, dynamic: list[list[int]]) -> str:
    each = ["{" + ", ".join(f"{dim}: torch.export.Dim.AUTO" for dim in dims) + "}" for dims in dynamic]
    inputs = {
        "kwargs": "{}",
        "dynamic_shapes": f"({', '.join(each)}{',' * (len(each) == 1)})",
        "calls": "[(each, {}) for each in make()[1]]",
    }
    return recipe.as_a_function("build(model, args)", inputs)


def tensor_source(tensor: torch.Tensor, values: str | None, seed: int) -> str:
    """An expression for a tensor with this one's shape, strides, dtype and range."""
    expanded = [size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    pick = tuple(slice(0, 1) if repeats else slice(None) for repeats in expanded)
    core = tensor[pick] if any(expanded) else tensor
    if values and any(expanded):
        values += f"[{', '.join(':1' if repeats else ':' for repeats in expanded)}]"
    code = values or _seeded(core, seed)
    in_memory = sorted(range(core.ndim), key=lambda dim: -core.stride(dim))
    if not core.is_contiguous() and not values and core.permute(in_memory).is_contiguous():
        back = tuple(in_memory.index(dim) for dim in range(core.ndim))
        code = f"{_seeded(core.permute(in_memory), seed)}.permute{back}"
    elif not core.is_contiguous():
        dtype = "" if core.dtype == torch.get_default_dtype() else f", dtype={core.dtype}"
        code = f"torch.empty_strided({tuple(core.shape)}, {core.stride()}{dtype}).copy_({code})"
    if tensor.device != torch.get_default_device():
        code += f'.to("{tensor.device}")'
    return f"{code}.expand{tuple(tensor.shape)}" if any(expanded) else code


def _seeded(tensor: torch.Tensor, seed: int) -> str:
    shape, found = tuple(tensor.shape), sketch(as_array(tensor), seed)
    numbers = [number_source(each) for each in found.numbers]
    dtype: torch.dtype | None = torch.get_default_dtype()
    match found.kind:
        case "full":
            return f"torch.full({shape}, {numbers[0]}, dtype={tensor.dtype})"
        case "tril" | "triu" | "mask":
            code = f"torch.ones({shape}, dtype=torch.bool).{found.kind}({numbers[0]})"
            code, dtype = (
                f"(torch.rand({shape}) < {numbers[0]})" if found.kind == "mask" else code,
                torch.bool,
            )
            if found.numbers[1:] != (1, 0):
                code, dtype = f"torch.where({code}, {numbers[1]}, {numbers[2]})", None
        case "count":
            repeats = f".repeat{(*shape[:-1], 1)}" if len(shape) > 1 else ""
            code, dtype = f"torch.arange({shape[-1]}){repeats}", torch.int64
        case "distinct":
            count = found.numbers[1] - found.numbers[0] + 1
            start = f" + {numbers[0]}" if found.numbers[0] else ""
            code, dtype = f"(torch.randperm({count})[:{tensor.numel()}].view({shape}){start})", torch.int64
        case "integers":
            code, dtype = (
                f"torch.randint({numbers[0]}, {min(found.numbers[1] + 1, 2**63 - 1)}, {shape})",
                torch.int64,
            )
        case "normal":
            code = f"torch.normal(0, {numbers[0]}, {shape}).clamp({numbers[1]}, {numbers[2]})"
        case _:
            code = f"torch.empty({shape}).uniform_({numbers[0]}, {numbers[1]})"
    return code if dtype == tensor.dtype else f"{code}.to({tensor.dtype})"
