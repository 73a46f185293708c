"""Follow a model in a narrow dtype beside the original, call by call, to where the answer is lost.

The two runs may take different branches, as when a model clamps in float16 alone. So calls are paired by
their module, line and name, and a call with no partner hands on what it was given.
"""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from firstbad.judge.compare import EPSILON, Comparison, worst
from firstbad.judge.expected import OF_THE_LARGEST, compare_narrow
from firstbad.judge.leaves import leaves
from firstbad.judge.outcomes import Failure, Verdict, shorten
from firstbad.judge.parts import NO_DIGITS
from firstbad.subjects.torch.hooks import EachCall, Place, locating
from firstbad.subjects.torch.problem import Mode, TorchProblem
from firstbad.subjects.torch.program import aten_name
from firstbad.subjects.torch.shadow import Shadow, has_shadow
from firstbad.subjects.torch.state import fresh, restoring, state_of
from firstbad.subjects.torch.tape import function_name, nested_leaves

SAMPLE = 1 << 18  # elements kept of each of the original's results
JUMP = 4.0  # an operation is a suspect when its error is this many times what it was given
BLURRED = 0.1  # of a small sum. More than this is another answer
MOST_NODES = 64  # of the backward graph, for one torch call
VANISHED = 0.05  # of a gradient's total size
ORDERINGS = {"sort", "argsort", "topk"}
CHOICES = {*ORDERINGS, "argmax", "argmin", "max", "min", "gt", "ge", "lt", "le"}
SUMS = {"linear", "matmul", "sum", "mean", "dot", "einsum", "addmm"}
Original = dict[Hashable, list[tuple[torch.Size, torch.Tensor, bool]]]  # shape, sample, is it all finite


@dataclass(frozen=True)
class Operation:
    index: int
    op: str
    place: Place
    inherited: float  # this and `made` are in multiples of what rounding explains
    made: float | None
    detail: str = ""
    in_backward: bool = False


@dataclass(frozen=True)
class Taint:
    excess: float = 0.0
    blamed: frozenset[Operation] = frozenset()


@dataclass
class Trace:
    trial: Verdict = Verdict("clean")
    operations: list[Operation] = field(default_factory=list)
    culprit: Operation | None = None
    near_ties: int = 0
    suspects: list[Operation] = field(default_factory=list)  # each jump, harmful or not


@contextmanager
def _paired(
    model: torch.nn.Module, visit: Callable[..., Any], counts: Counter[Any], mode: Mode
) -> Iterator[None]:
    def with_a_key(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, place = function_name(function), here()
        counts[name, place] += 1
        key = name, place, counts[name, place]
        return visit(key, _tensors((args, kwargs)), lambda: function(*args, **kwargs))

    with mode.calling(), locating(model, sys._getframe(2)) as here, EachCall(with_a_key):
        yield


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in nested_leaves(value) if isinstance(x, torch.Tensor) and x.layout == torch.strided]


def _results(name: str, inputs: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    if name == "__setitem__":
        return inputs[:1]
    return [] if "empty" in name else _tensors(result)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten()[:: (tensor.numel() // SAMPLE) | 1] if tensor.is_floating_point() else tensor


def _gradient_hooks(inputs: list[torch.Tensor], result: Any, see: Callable[[int, Any], None]) -> None:
    """`see` gets each gradient that this call hands back, apart from those of the inputs' other readers."""
    ends = {
        torch.autograd.graph.get_gradient_edge(x).node
        for x in inputs
        if x.requires_grad and torch.is_grad_enabled()
    }
    pending = [x.grad_fn for x in _tensors(result) if x.grad_fn and x.grad_fn not in ends]
    nodes, numbers = set(), count()
    while pending and ends:
        if (node := pending.pop()) in nodes:
            continue
        nodes.add(node)
        for place, (before, _) in enumerate(node.next_functions):
            if before in ends:
                node.register_hook(partial(_hand_on, see, next(numbers), place))
            elif before and len(nodes) < MOST_NODES:
                pending.append(before)


def _hand_on(see: Callable[[int, Any], None], number: int, place: int, given: Any, _: Any) -> None:
    if given[place] is not None and given[place].layout == torch.strided:
        see(number, given[place])


def record_original(problem: TorchProblem) -> Original:
    original: Original = {}

    def visit(key: Any, inputs: list[torch.Tensor], run: Callable[[], Any]) -> Any:
        result = run()
        _gradient_hooks(inputs, result, lambda at, gradient: keep((key, at), [gradient]))
        keep(key, _results(key[0], inputs, result))
        return result

    def keep(key: Any, results: list[torch.Tensor]) -> None:
        original[key] = [
            (x.shape, _sample(x).clone(), bool((x.abs() < 1e8).all()) if x.is_floating_point() else False)
            for x in map(torch.detach, results)
        ]

    counts: Counter[Any] = Counter()
    with restoring(problem.model):
        for call in map(fresh, problem.calls):
            with _paired(problem.model, visit, counts, problem.mode):
                output = problem.model(*call.args, **call.kwargs)
            problem.gradients(state_of(problem.model), call, leaves(output))
    return original


def follow(original: Original, problem: TorchProblem, backend: Any) -> Trace:
    return _Follower(original, backend.dtype).follow(problem, backend)


class _Follower:
    def __init__(self, original: Original, dtype: str) -> None:
        self.trace = Trace()
        self._original, self._dtype = original, dtype
        self._taints = WeakIdKeyDictionary()
        self._raised: Operation | None = None
        self._gradients: list[Operation] = []  # in the order of the backward pass

    def follow(self, problem: TorchProblem, backend: Any) -> Trace:
        counts: Counter[Any] = Counter()
        _, narrow = problem.build(backend)
        for number, (call, expected) in enumerate(zip(problem.calls, problem.expected(), strict=True)):
            call = fresh(call)
            try:
                with _paired(narrow, self._visit, counts, problem.mode):
                    output = narrow(*call.args, **call.kwargs)
                gradients = problem.gradients(state_of(narrow), call, leaves(output))
            except Exception as error:
                self.trace.trial = Verdict("crash", failure=Failure.of(error), call=number)
                self.trace.culprit = self._raised
                break
            found = problem.leaves_of(output, call, {}, {}) | gradients
            comparison = backend.yardstick(expected).compare(found)
            self.trace.trial = Verdict("wrong" if comparison.wrong else "clean", comparison, call=number)
            if self.trace.trial.in_backward:
                self.trace.culprit = self._first_lost_gradient()
                break
            self._gradients.clear()
            if comparison.wrong:
                reaching = {each for x in _tensors(list(found.values())) for each in self._taint(x).blamed}
                self.trace.culprit = min(reaching or self.trace.suspects, key=lambda x: x.index, default=None)
                break
        return self.trace

    def _see_gradient(self, key: Any, op: str, at: int, gradient: torch.Tensor) -> None:
        """That of one input of an operation."""
        if (partners := self._original.get((key, at))) and partners[0][0] == gradient.shape:
            found = replace(self._compare([gradient], partners), name="the gradient that it hands back")
            original = partners[0][1]
            lost = original[_sample(gradient) == 0].abs().sum() / original.abs().sum()
            detail = (
                f"{found.name} vanishes: {lost:.0%} of it is flushed to zero" if lost > VANISHED else found
            )
            inherited = max((each.made or 0 for each in self._gradients[-1:]), default=0.0)
            index = len(self.trace.operations)
            self._gradients.append(Operation(index, op, key[1], inherited, found.excess, str(detail), True))
            self.trace.operations.append(self._gradients[-1])

    def _first_lost_gradient(self) -> Operation | None:
        return next((each for each in self._gradients if (each.made or 0) > 1), None)

    def _taint(self, tensor: torch.Tensor) -> Taint:
        return self._taints.get(tensor, Taint())

    def _visit(self, key: Any, inputs: list[torch.Tensor], run: Callable[[], Any]) -> Any:
        name, place, _ = key
        taints = [self._taint(each) for each in inputs]
        inherited = max((each.excess for each in taints), default=0.0)
        blamed = frozenset().union(*(each.blamed for each in taints))
        index, op = len(self.trace.operations), aten_name(name) or f"aten.{name.strip('_')}"
        try:
            result = run()
        except Exception as error:
            self._raised = Operation(index, op, place, inherited, None, str(Failure.of(error)))
            self.trace.operations.append(self._raised)
            raise
        _gradient_hooks(inputs, result, partial(self._see_gradient, key, op))
        results, partners = _results(name, inputs, result), self._original.get(key, [])
        is_paired = results and [x.shape for x in results] == [shape for shape, *_ in partners]
        excess = inherited
        if is_paired and not all(_is_view(x, inputs) for x in results):
            comparison = self._compare(results, partners)
            if comparison.wrong and inherited <= 1 and _is_near_tie(name, results, partners, self._dtype):
                self.trace.near_ties += 1
                result = _decided_as(result, partners, name in SUMS)
                results = _results(name, inputs, result)
                comparison = self._compare(results, partners)
            excess = comparison.excess
            operation = Operation(index, op, place, inherited, excess, str(comparison))
            self.trace.operations.append(operation)
            # An error that has died away again, as an infinity does inside a sigmoid, did no harm.
            blamed = frozenset(each for each in blamed if excess > max(2 * each.inherited, 0.25))
            if excess > max(1, JUMP * inherited) and inherited <= 1 and not blamed:
                self.trace.suspects.append(operation)
                blamed = frozenset([operation])
        for tensor in results:
            self._taints[tensor] = Taint(excess, blamed)
        return result

    def _compare(self, results: list[torch.Tensor], partners: list[Any]) -> Comparison:
        def one(tensor: torch.Tensor, sample: torch.Tensor, is_finite: bool) -> Comparison:
            found = compare_narrow("its result", _sample(tensor), sample, self._dtype)
            if is_finite and not found.mismatch and not tensor.isfinite().all():  # outside the sample
                return Comparison(
                    torch.inf, 0, torch.inf, "its result", "is not finite, as the original's is"
                )
            return found

        return worst(one(x, sample, finite) for x, (_, sample, finite) in zip(results, partners, strict=True))


def _is_view(tensor: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
    storage = tensor.untyped_storage()
    return any(each is not tensor and each.untyped_storage() is storage for each in inputs[:1])


def _is_near_tie(name: str, results: list[torch.Tensor], partners: list[Any], dtype: str) -> bool:
    """Any rounding tips some close choices, and blurs a lone sum that happens to come near zero."""
    if name in SUMS:
        original, most = partners[0][1], min(OF_THE_LARGEST * EPSILON[dtype], BLURRED)
        is_few = original.numel() < 8 and original.is_floating_point()
        return is_few and bool((results[0].flatten() - original).abs().max() <= most * original.abs().max())
    choices = [
        (x, sample) for x, (_, sample, _) in zip(results, partners, strict=True) if not x.is_floating_point()
    ]
    few = all((x != original).sum() <= max(1, x.numel() / 5) for x, original in choices)
    return name.strip("_") in CHOICES and bool(choices) and (few or name in ORDERINGS)


def _decided_as(result: Any, partners: list[Any], floats_too: bool) -> Any:
    flat, structure = tree_flatten(result)
    decided = [
        sample.to(x.dtype).view(shape).clone() if floats_too or not x.is_floating_point() else x
        for x, (shape, sample, _) in zip(flat, partners, strict=True)
    ]
    return tree_unflatten(decided, structure)


# Where a model loses its digits in eager: the operation after which rounding is as large as the result.

MANY = 0.02  # of the elements. Fewer than this lose their digits in any sum, by coming near zero


class _Tracing(Shadow):
    def __init__(self, here: Callable[[], Place], is_void: bool) -> None:
        super().__init__()
        self._here, self._is_void = here, is_void
        self.origins = WeakIdKeyDictionary()  # storage → its share of lost elements, and who lost them

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if getattr(op, "is_view", True):
            return result
        inherited, origin = self.origin_of((args, kwargs))
        for tensor in filter(has_shadow, tree_leaves(result)):
            if (share := self._lost(tensor)) > MANY:
                is_new = share > 2 * inherited
                self.origins[tensor.untyped_storage()] = share, self._in_words(op) if is_new else origin
        return result

    def origin_of(self, value: Any) -> tuple[float, str]:
        tensors = filter(has_shadow, tree_leaves(value))
        return max((self.origins.get(x.untyped_storage(), (0.0, "")) for x in tensors), default=(0.0, ""))

    def _lost(self, tensor: torch.Tensor) -> float:
        if self._is_void:
            return float((~tensor.isfinite()).float().mean().nan_to_num(1))
        exact = self.of(tensor)
        return float(((tensor - exact).abs() > NO_DIGITS * exact.abs()).float().mean().nan_to_num(0))

    def _in_words(self, op: Any) -> str:
        place = self._here()
        where = [
            f"in {place.module}" * bool(place.module),
            f"at {shorten(place.source)}" if place.source else "",
        ]
        return " ".join([str(op.overloadpacket), *filter(None, where)])


def where_digits_are_lost(problem: TorchProblem, is_void: bool = False) -> str:
    """The operation and its place, or nothing. If `is_void`, the one that first makes NaNs or nothing."""
    with locating(problem.model, sys._getframe()) as here:
        shadow = _Tracing(here, is_void)
        return max(shadow.origin_of(list(leaves.values())) for leaves in problem.run_eager(shadow))[1]
