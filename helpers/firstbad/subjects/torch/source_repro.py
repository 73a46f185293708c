"""repro.py for a bug in how Python is traced: the guilty module's own source, less what does not matter."""

import ast
import copy
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from firstbad.search.contracts import Backend, Draft, Node
from firstbad.search.stand_ins import (
    Definition,
    Import,
    Withheld,
    definitions_of,
    is_plain,
    stand_in,
    written,
)
from firstbad.subjects.torch.problem import TorchProblem
from firstbad.subjects.torch.torch_repro import Writer, tensor_source
from firstbad.torch_compat import dynamic_dims

MOST_LINES = 200  # more is no longer a repro
BUILT_IN = vars(torch.nn.Module()).keys()


class CannotSpell(Exception):
    """A value that no source can make."""


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Source:
    """The user's definitions, and the statements that make the module from them."""

    definitions: tuple[Definition, ...]
    making: tuple[str, ...]

    def smaller(self) -> Iterator["Source"]:
        """Each with one statement or method less, last first."""
        for at, text in reversed(list(enumerate(self.definitions))):
            for shorter in _without_a_statement(text) if type(text) is str else ():
                yield replace(
                    self, definitions=(*self.definitions[:at], shorter, *self.definitions[at + 1 :])
                )


def sources_of(module: torch.nn.Module) -> Iterator[Source]:
    """By its constructor and, for one whose arguments are not known, attribute by attribute."""
    for spell in (_constructed, _assembled):
        kinds: dict[type, None] = {}
        with suppress(CannotSpell):
            making = spell(module, "module", kinds)
            seen = {"torch"}
            found = [x for kind in kinds for x in definitions_of(kind.__name__, kind, seen)]
            definitions = tuple(_without_comments(x) if type(x) is str else x for x in found)
            if sum(str(each).count("\n") for each in definitions) + len(making) <= MOST_LINES:
                yield Source(definitions, tuple(making))


def draft_of(
    source: Source, part: TorchProblem, backend: Backend, nodes: Sequence[Node], writes: bool, seed: int = 0
) -> Draft:
    flat = [tree_flatten((call.args, call.kwargs)) for call in part.calls]
    (first, form), columns = flat[0], list(zip(*(leaves for leaves, _ in flat), strict=False))
    if any(other != form for _, other in flat):
        raise CannotSpell
    varying = [at for at, x in enumerate(columns) if torch.is_tensor(x[0]) or len({*map(repr, x)}) > 1]
    args, kwargs = tree_unflatten(
        [_Code(f"x{varying.index(at)}" if at in varying else _spelt(x, seed)) for at, x in enumerate(first)],
        form,
    )
    given = ", ".join([*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())])
    dynamic = [dynamic_dims(first[at]) if torch.is_tensor(first[at]) else [] for at in varying]
    calls = [[_as_an_input(leaves[at], seed) for at in varying] for leaves, _ in flat]
    lines = [f"torch.manual_seed({seed})"]
    lines += [f"random.seed({seed})"] if Import("import random") in source.definitions else []
    lines += [
        *source.making,
        "calls = [",
        *(f"    ({''.join(f'{x}, ' for x in each)})," for each in calls),
        "]",
    ]
    if any(dynamic):
        lines += ["for args in calls:"]
        lines += [
            f"    torch._dynamo.maybe_mark_dynamic(args[{at}], {x})" for at, x in enumerate(dynamic) if x
        ]
    lines.append(f"return Repro(module).train({part.model.training}), calls")
    model = REPRO.format(
        inputs="".join(f", x{at}" for at in range(len(varying))),
        given=given,
        make=textwrap.indent("\n".join(lines), "    "),
    )
    imports, defined = written(source.definitions, {})
    # The trial runs the very text of the script, so the user's code goes with the model.
    writer = Writer(
        backend, nodes, part.mode, dynamic, writes, list(map(Import, imports)), is_users_code=True
    )
    objects: dict[str, Any] = {}
    exec("\n".join(imports), objects)
    private = [each.value for each in source.definitions if isinstance(each, Withheld)]
    return replace(writer, objects=objects).draft("\n\n\n".join([*defined, model]), {}, private)


REPRO = """class Repro(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self{inputs}):
        return self.inner({given})


def make():
{make}"""


def _constructed(module: torch.nn.Module, name: str, kinds: dict[type, None]) -> list[str]:
    """An argument is taken from the attribute of its name."""
    kinds[type(module)], given = None, []
    for each in list(inspect.signature(type(module).__init__).parameters.values())[1:]:
        if each.name in vars(module):
            given.append(f"{each.name}={_spelt(vars(module)[each.name])}")
        elif each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise CannotSpell
    first = next((x for x in module.parameters() if x.is_floating_point()), torch.zeros(()))
    is_usual = first.is_cpu and first.dtype == torch.float32
    moved = "" if is_usual else f'.to("{first.device}", {first.dtype})'
    return [f"{name} = {type(module).__name__}({', '.join(given)}){moved}"]


def _assembled(module: torch.nn.Module, name: str, kinds: dict[type, None]) -> list[str]:
    kinds[type(module)] = None
    lines = [f"torch.nn.Module.__init__({name} := object.__new__({type(module).__name__}))"]
    for key, child in module.named_children():
        lines += _assembled(child, inner := f"{name}_", kinds)
        lines.append(f"{name}.add_module({key!r}, {inner})")
    for key, weight in module._parameters.items():
        text = "None" if weight is None else f"torch.nn.Parameter({_spelt(weight)}, {weight.requires_grad})"
        lines.append(f"{name}.register_parameter({key!r}, {text})")
    lines += [f"{name}.register_buffer({key!r}, {_spelt(x)})" for key, x in module._buffers.items()]
    for key in sorted(vars(module).keys() - BUILT_IN):
        with suppress(CannotSpell):  # the trial shows whether it is needed
            lines.append(f"{name}.{key} = {_spelt(vars(module)[key])}")
    return lines


def _as_an_input(value: Any, seed: int) -> str:
    return _spelt(value, seed) + (".requires_grad_()" if getattr(value, "requires_grad", False) else "")


def _spelt(value: Any, seed: int = 0) -> _Code:
    """With none of the user's data."""
    if isinstance(value, torch.Tensor):
        return _Code(tensor_source(value, None, seed))
    if type(value) in (list, tuple):
        return _Code(type(value)(_spelt(each, seed) for each in value))
    if type(value) is dict:
        return _Code({_spelt(key): _spelt(each, seed) for key, each in value.items()})
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        text = repr(value if is_plain(value) else stand_in(value))
        return _Code(f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text)
    raise CannotSpell


def _without_comments(text: str) -> str:
    tree = ast.parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree) if isinstance(tree.body[0], ast.FunctionDef | ast.ClassDef) else text


def _without_a_statement(text: str) -> Iterator[str]:
    def blocks(tree: ast.Module) -> list[list[ast.stmt]]:
        found = (
            getattr(x, name, None) for x in ast.walk(tree) if x is not tree for name in ("body", "orelse")
        )
        return [each for each in found if isinstance(each, list)]

    whole = ast.parse(text)
    for number, block in enumerate(blocks(whole)):
        for at in reversed(
            [at for at, each in enumerate(block) if not isinstance(each, ast.Pass | ast.Return)]
        ):
            own = blocks(tree := copy.deepcopy(whole))[number]
            own[at : at + 1] = [] if len(own) > 1 else [ast.Pass()]
            yield ast.unparse(tree)
