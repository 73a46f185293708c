"""A float64 shadow of an eager run.

`model.double()` fails on models that cast inside `forward`, and changes what `finfo` and dtype tests do.
Here the model runs unchanged, and each operation is repeated on float64 copies of its inputs. The shadow
takes eager's branches, indices, random numbers and overflows, so the two differ by rounding alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.torch_compat import named_arguments
from firstbad.torch_graphs.close_calls import STEPS, Nudge, is_decision
from firstbad.torch_graphs.tf32 import as_tf32

aten = torch.ops.aten
WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


def has_shadow(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.dtype in WIDER
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested or value.is_conj() or value.is_neg())
    )


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation changes in place."""
    given = named_arguments(op, args, kwargs)
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in op.name() and given.get("training"):  # its schema does not say so
        names = ["running_mean", "running_var"]
    written = tree_leaves([given.get(name) for name in names])
    return [each for each in written if isinstance(each, torch.Tensor) and each.layout == torch.strided]


class Shadow(TorchDispatchMode):
    """Run a model inside `with Shadow() as shadow:`, then ask for `shadow.of(tensor)`."""

    supports_higher_order_operators = True

    def __init__(
        self, nudge: Nudge | None = None, tf32_truncates: bool | None = None, widens: bool = True
    ) -> None:
        """With a `nudge`, each close call is decided on inputs moved by a few times their rounding error.

        Unless `tf32_truncates` is None, the model's own matrix products run in TF32.
        If it `widens` nothing, it only notes the model's writes and decisions.
        """
        super().__init__()
        self._nudge, self._tf32_truncates, self._widens = nudge, tf32_truncates, widens
        self._written = WeakIdKeyDictionary()
        self.before_write: Callable[[Any], None] = lambda _: None
        self.made_decisions = False
        # One flat copy for each storage, so views and in-place writes need no care of their own.
        self._copies = WeakIdKeyDictionary()

    def of(self, value: Any) -> Any:
        if not has_shadow(value):
            return value
        dtype, flat = self._copies.get(value.untyped_storage(), (None, None))
        if dtype != value.dtype or flat.numel() * value.element_size() != value.untyped_storage().nbytes():
            return value.detach().to(WIDER[value.dtype])  # not kept: weights would triple the memory
        return flat.as_strided(value.shape, value.stride(), value.storage_offset())

    def wrote_to(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._written

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        length = storage.nbytes() // tensor.element_size()
        dtype, flat = self._copies.get(storage, (None, None))
        if dtype != tensor.dtype or flat.numel() != length:
            whole = tensor.detach().as_strided((length,), (1,), 0)
            self._copies[storage] = tensor.dtype, whole.to(WIDER[tensor.dtype])
        return self.of(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)  # torch.cond and its kind
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in UNINITIALISED:
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        for tensor in written:
            self.before_write(tensor)
            self._written[tensor.untyped_storage()] = True
        if is_decision(op, args, kwargs):
            self.made_decisions = True
            if self._nudge and not written:
                return self._nudge.decide(op, args, kwargs, self.of)
        if not self._widens:
            return op(*args, **kwargs)
        for tensor in filter(has_shadow, written):
            self._keep(tensor)
        wide = self._run_wide(op, args, kwargs) if all(map(has_shadow, written)) else None
        if self._tf32_truncates is not None and not written:
            args = as_tf32(op, args, self._tf32_truncates)
        result = op(*args, **kwargs)
        for tensor in filter(has_shadow, written):
            self._settle(tensor, None if wide is None else self.of(tensor))
        for tensor, exact in zip(tree_leaves(result), tree_leaves(wide), strict=False):
            is_new = has_shadow(tensor) and not any(tensor is each for each in written)
            if is_new and isinstance(exact, torch.Tensor) and exact.shape == tensor.shape:
                self._settle(tensor, exact)
        return result

    def _run_wide(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Attention is tagged as random for its dropout, which is off in a model that repeats itself.
        random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
        if random or op.overloadpacket in STEPS or kwargs.get("rounding_mode") or op.namespace != "aten":
            return None  # a custom operation may have side effects, so it runs only once

        def widen(value: Any) -> Any:
            return WIDER.get(value, value) if isinstance(value, torch.dtype) else self.of(value)

        try:
            return op(*tree_map(widen, args), **tree_map(widen, kwargs))
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None  # no float64 kernel, or the real call is about to raise the same

    def _settle(self, tensor: torch.Tensor, exact: torch.Tensor | None) -> None:
        if exact is None:
            exact = tensor
        elif not (tensor.sum() + exact.sum()).isfinite():
            exact = torch.where(tensor.isfinite() & exact.isfinite(), exact, tensor)
        if 0 not in tensor.stride() or tensor.is_contiguous():
            self._keep(tensor).copy_(exact.detach())
