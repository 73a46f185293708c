"""A float64 shadow of an eager run.

`model.double()` fails on models that cast inside `forward`, and changes what `finfo` and dtype tests do.
Here the model runs unchanged, and each operation is repeated on float64 copies of its inputs. The shadow
takes eager's branches, indices, random numbers and overflows, so the two differ by rounding alone.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.judge.expected import Expected, Tf32, UnderTf32
from firstbad.judge.outcomes import raise_if_of_the_machine
from firstbad.subjects.torch.perturbations import (
    SELECTIONS,
    STEPS,
    Nudge,
    Selections,
    Shake,
    is_decision,
    is_plain,
)
from firstbad.torch_compat import OpOverload, named_arguments

aten = torch.ops.aten
WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.float64: torch.float64,  # nothing is wider, but it can be shaken
    torch.complex64: torch.complex128,
    torch.complex128: torch.complex128,
}
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# A GPU's fused kernels refuse float64 or, as cuDNN's does, read it as another dtype.
FUSED_ATTENTION = re.compile(r"_(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention(_\w+)?")
QUERIES_AT_ONCE = 256


def has_shadow(value: Any) -> bool:
    return is_plain(value) and value.dtype in WIDER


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
        self,
        nudge: Nudge | None = None,
        tf32: Tf32 | None = None,
        widens: bool = True,
        shake: Shake | None = None,
    ) -> None:
        """With a `nudge`, each close call is decided on inputs moved by a few times their rounding error.

        With `tf32`, the model's own matrix products run in TF32. With a `shake`, the shadow is not exact.
        If it `widens` nothing, it only notes the model's writes and decisions.
        """
        super().__init__()
        self._nudge, self._tf32, self._widens, self._shake = nudge, tf32, widens, shake
        self._written = WeakIdKeyDictionary()
        self.before_write: Callable[[Any], None] = lambda _: None
        self.made_decisions = self.ranks = False
        self.selections = Selections()
        self._guesses = Shake()
        # One flat copy for each storage, so views and in-place writes need no care of their own.
        self._copies = WeakIdKeyDictionary()

    def of(self, value: Any) -> Any:
        if not has_shadow(value):
            return value
        kind, flat = self._copies.get(value.untyped_storage(), (None, None))
        if kind != _kind_of_storage(value):
            return value.detach().to(WIDER[value.dtype])  # not kept: weights would triple the memory
        if value.is_complex():
            flat = flat[: len(flat) // 2 * 2].view(torch.complex128)
        wide = flat.as_strided(value.shape, value.stride(), value.storage_offset())
        return wide.conj() if value.is_conj() else wide._neg_view() if value.is_neg() else wide

    def wrote_to(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and tensor.untyped_storage() in self._written

    def _keep(self, tensor: torch.Tensor) -> torch.Tensor:
        storage, kind = tensor.untyped_storage(), _kind_of_storage(tensor)
        if self._copies.get(storage, (None, None))[0] != kind:
            whole = tensor.new_empty(0, dtype=tensor.dtype.to_real()).set_(storage)
            self._copies[storage] = kind, whole.to(torch.float64, copy=True)
        return self.of(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):  # torch.cond and its kind
            result = op(*args, **kwargs)
            for tensor in self._new_in(result, (args, kwargs)) if self._widens else ():
                self._settle(tensor, self._guess(tensor, (args, kwargs)))
            return result
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in UNINITIALISED:
            return op(*args, **kwargs)
        written = written_by(op, args, kwargs)
        for tensor in written:
            self.before_write(tensor)
            self._written[tensor.untyped_storage()] = True
            self.selections.forget(tensor)
        if is_decision(op, args, kwargs):
            self.made_decisions = True
            self.ranks |= op in SELECTIONS
            if self._nudge and not written:
                return self._nudge.decide(op, args, kwargs, self.of)
        return self._run_both(op, args, kwargs, written) if self._widens else op(*args, **kwargs)

    def _run_both(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        for tensor in filter(has_shadow, written):
            self._keep(tensor)
        # Attention is tagged as random for its dropout, which is off in a model that repeats itself.
        is_random = torch.Tag.nondeterministic_seeded in op.tags and not re.search("attention|rnn", op.name())
        is_a_step = op.overloadpacket in STEPS or kwargs.get("rounding_mode")
        follows_eager = is_random or (is_a_step and not self._shake)
        can_widen = not follows_eager and all(map(has_shadow, written))
        wide = self._run_wide(op, args, kwargs, written) if can_widen else None
        result = op(*(args if written else as_tf32(op, args, self._tf32)), **kwargs)
        self.selections.note(op, args, kwargs, result, self.of)

        twins = {id(x): twin for x, twin in zip(tree_leaves(result), tree_leaves(wide), strict=False)}
        twins |= {id(x): self.of(x) for x in written if wide is not None}
        for tensor in [*filter(has_shadow, written), *self._new_in(result, written)]:
            exact = twins.get(id(tensor))
            if not (isinstance(exact, torch.Tensor) and exact.shape == tensor.shape):
                exact = None if follows_eager or wide is not None else self._guess(tensor, (args, kwargs))
            elif self._shake:
                exact = self._shake.result(op, args, tensor, exact)
            self._settle(tensor, exact)
        return result

    def _new_in(self, result: Any, given: Any) -> list[torch.Tensor]:
        old = set(map(id, tree_leaves(given)))
        return [each for each in tree_leaves(result) if has_shadow(each) and id(each) not in old]

    def _run_wide(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        """None if it cannot be done."""

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return WIDER.get(value, value)
            if not (self._shake and has_shadow(value)) or any(value is each for each in written):
                return self.of(value)
            return self._shake.operand(op, value, self.of(value), uses_tf32(op, self._tf32))

        if op.namespace != "aten":
            return None  # a custom operation may have side effects, so it runs only once
        name = op.overloadpacket.__name__
        try:
            args, kwargs = tree_map(widen, (args, kwargs))
            if FUSED_ATTENTION.fullmatch(name) and not name.endswith("for_cpu"):
                return _attention(**named_arguments(op, args, kwargs)) if "dot_product" in name else None
            return op(*args, **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise_if_of_the_machine(error)
            return None  # no float64 kernel, or the real call is about to raise the same

    def _guess(self, tensor: torch.Tensor, given: Any) -> torch.Tensor:
        """What has no float64 twin is not exact: say that it rounds once, and hands on its inputs' error."""
        share = self._shake.share(tensor) if self._shake else torch.finfo(tensor.dtype).eps / 2
        for each in filter(has_shadow, tree_leaves(given)):
            if each.untyped_storage() in self._copies and each.numel():
                exact = self.of(each)
                error, size = ((each - exact).abs().nan_to_num(0, 0, 0), exact.abs().nan_to_num(0, 0, 0))
                share = max(share, min(float((error.sum() / size.sum()).nan_to_num(0)), 1))
        size = tensor.abs().nan_to_num(0, 0, 0).double()
        around = [size.mean(axis, keepdim=True) for axis, length in enumerate(size.shape) if length > 1]
        size = size.maximum(functools.reduce(torch.minimum, around)) if around else size
        return tensor + share * size * (self._shake or self._guesses).noise(tensor)

    def _settle(self, tensor: torch.Tensor, exact: torch.Tensor | None) -> None:
        if exact is None:
            exact = tensor
        elif not (tensor.sum() + exact.sum()).isfinite():
            exact = torch.where(tensor.isfinite() & exact.isfinite(), exact, tensor)
        if 0 not in tensor.stride() or tensor.is_contiguous():
            self._keep(tensor).copy_(exact.detach())


def _kind_of_storage(tensor: torch.Tensor) -> tuple[torch.dtype, int]:
    """The same for a complex tensor as for its real and imaginary parts, which are views of it."""
    return tensor.dtype.to_real(), tensor.untyped_storage().nbytes()


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: torch.Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> torch.Tensor:
    """The plain mathematics, on (batch, heads, tokens, size). A few queries at a time save memory."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries, keys = (torch.arange(each.shape[2], device=query.device) for each in (query, key))
    results = []
    for rows in queries.split(QUERIES_AT_ONCE):
        scores = query[:, :, rows] @ key.mT * scale
        if attn_bias is not None:
            scores += attn_bias.expand(*scores.shape[:2], len(queries), len(keys))[:, :, rows]
        if is_causal:
            scores.masked_fill_(rows[:, None] < keys, -torch.inf)
        results.append(scores.softmax(-1).nan_to_num(0) @ value)
    return torch.cat(results, dim=2)


# TF32 on any device, for the operations that a GPU's matrix units run.

PRODUCTS = re.compile(r"(add|addb|badd)?b?mm|.*convolution.*|.*attention.*|.*rnn.*|_transformer_encoder.*")
DROPPED_BITS = 13


def uses_tf32(op: Any, tf32: Tf32 | None) -> bool:
    name = op.overloadpacket.__name__
    if not (tf32 and PRODUCTS.fullmatch(name)):
        return False
    return tf32.convolutions if "convolution" in name or "rnn" in name else tf32.products


def allowed_on_a_gpu() -> Tf32 | None:
    """Where torch's settings let its own compilers use TF32."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # from torch 2.9, reading the older flags raises once these are set
        found = Tf32(matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32")
    else:
        found = Tf32(matmul.allow_tf32, cudnn.allow_tf32)
    return found if found.products or found.convolutions else None


def as_torch_allows(expected: Expected) -> Expected:
    """On a GPU, a compiler may pick a TF32 kernel where eager does not, as far as torch's flags allow."""
    on_a_gpu = any(getattr(leaf, "is_cuda", False) for leaf in expected.eager.values())
    tf32 = allowed_on_a_gpu() if on_a_gpu else None
    return UnderTf32.around(expected, uses=tf32) if tf32 else expected


def as_tf32(op: Any, args: Any, tf32: Tf32 | None) -> Any:
    """The arguments as the operation would read them."""
    if not (tf32 and uses_tf32(op, tf32)):
        return args
    name = op.overloadpacket.__name__
    truncates = tf32.convolutions_truncate if "convolution" in name else tf32.truncates
    half = 0 if truncates else 1 << (DROPPED_BITS - 1)

    def cut(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32 or x.ndim < 2 or x.layout != torch.strided:
            return x
        short = ((x.contiguous().view(torch.int32) + half) & -(1 << DROPPED_BITS)).view(torch.float32)
        return torch.where(short.isfinite(), short, x)

    added = int("add" in name)  # the first argument of addmm is a bias
    return (*args[:added], *tree_map_only(torch.Tensor, cut, tuple(args[added:])))
