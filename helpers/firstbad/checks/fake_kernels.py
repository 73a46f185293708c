"""Does each operation's fake kernel promise what its real kernel gives?

Tracers never run the real kernels. They plan memory and choose code from what the fake ones say.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from firstbad.checks.result import Check, culprit_at
from firstbad.checks.running import Here, visit_operations
from firstbad.locate.failure import Failure
from firstbad.records import Culprit

# With these, torch's own kernels decline to promise anything.
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


def check_fake_kernels(model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Check:
    """Run the model in eager, and hold each operation's real outputs against its fake ones."""
    known: dict[str, list[str]] = {}
    culprits: dict[tuple[Any, ...], Culprit] = {}

    def visit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], here: Here) -> Any:
        key = repr((op, tree_map(_describe, (args, kwargs))))
        promised = None if key in known else _promise(op, args, kwargs)  # first: the real one may write
        result = op(*args, **kwargs)
        if key not in known:
            known[key] = list(_differences(op, promised, tree_leaves(result)))
        if known[key]:
            found = culprit_at(here(), [str(op.overloadpacket)], "; ".join(known[key]))
            culprits.setdefault((op, found.module, found.source), found)
        return result

    visit_operations(visit, model, args, kwargs)
    if not culprits:
        return Check(
            "clean", f"The fake kernels agree with the real ones in {len(known)} distinct calls.", []
        )
    ops = ", ".join(dict.fromkeys(each.ops[0] for each in culprits.values()))
    return Check("wrong", f"The fake kernel disagrees with the real one in {ops}.", list(culprits.values()))


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    facts = {"device": str(value.device), "dtype": str(value.dtype)}
    if value.is_nested or value.layout != torch.strided:
        return facts
    return facts | {"shape": tuple(value.shape), "strides": value.stride()}


def _promise(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | Failure | None:
    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_fallback_kernels=False)
    try:
        with _quiet():
            args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
            with mode:
                return tree_leaves(op(*args, **kwargs))
    except Exception as error:
        declines = isinstance(error, (*NEEDS_VALUES, fake_tensor.UnsupportedOperatorException))
        return None if declines and op.namespace == "aten" else Failure.of(error)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _differences(op: Any, promised: list[Any] | Failure | None, real: list[Any]) -> Iterator[str]:
    if isinstance(promised, Failure):
        yield f"the fake kernel fails, with {promised}"
    elif promised is not None and len(promised) != len(real):
        yield f"the fake kernel has {len(promised)} outputs, and the real one {len(real)}"
    elif promised is not None:
        for at, (fake, given) in enumerate(zip(promised, real, strict=True)):
            for fact, says, truth in _disagreements(_describe(fake), _describe(given)):
                yield f"{fact} of output {at}: fake {says}, real {truth}"


def _disagreements(fake: Any, real: Any) -> Iterator[tuple[Any, ...]]:
    if isinstance(fake, dict) != isinstance(real, dict):
        yield "kind", *("a tensor" if isinstance(each, dict) else each for each in (fake, real))
    elif isinstance(fake, dict):
        yield from (
            (fact, fake[fact], real[fact]) for fact in ("device", "dtype") if fake[fact] != real[fact]
        )
        if "shape" not in fake or "shape" not in real:
            return
        if len(fake["shape"]) != len(real["shape"]) or _differ(fake["shape"], real["shape"]).count(True):
            yield "shape", fake["shape"], real["shape"]
        elif 0 not in real["shape"]:
            differs = zip(_differ(fake["strides"], real["strides"]), real["shape"], strict=True)
            if any(differ and size > 1 for differ, size in differs):  # no step is taken along a size of 1
                yield "strides", fake["strides"], real["strides"]


def _differ(fake: tuple[Any, ...], real: tuple[int, ...]) -> list[bool]:
    """A size that depends on the data is a symbol, and fits any number."""
    return [isinstance(a, int) and a != b for a, b in zip(fake, real, strict=True)]
