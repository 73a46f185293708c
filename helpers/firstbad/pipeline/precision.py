"""`--backend eager`: where a narrow dtype loses the answer, and the fewest modules to keep in float32."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from firstbad.backends.eager import Eager
from firstbad.checks import culprit_at
from firstbad.diagnosis import Diagnosis
from firstbad.judge.outcomes import Verdict
from firstbad.pipeline.remedy import pasted, proven
from firstbad.pipeline.verdict import Method, row
from firstbad.records import BUG_SHOWED, Culprit, Repro
from firstbad.search.fewest import without_spares
from firstbad.search.locate import Fault, Reading, shrink
from firstbad.search.repro import write_repro
from firstbad.search.trials import Pieces
from firstbad.subjects.torch.model import TorchModel
from firstbad.subjects.torch.narrowing import Operation, Original, Trace, follow, record_original
from firstbad.workers import Died, tell

STYLES = [{}, {"results_stay_wide": True}]
LAST_STYLES = [{"results_stay_wide": True, "inputs_stay_wide": True}]
GRADUAL = {"float16": 6.0}  # with no one operation to blame, float16 may drift to a tenth of the spread
Follow = Callable[[Eager], Trace]
Mends = Callable[[Eager], bool]


class NarrowDtype(Method):
    model: TorchModel
    has_repros = False  # a loss that builds up has no one operation to show

    def judge(self) -> Diagnosis:
        assert isinstance(self.runner.backend, Eager)
        self.backend = backend = self.runner.backend
        title = f"In {backend.dtype}, the model"
        tell(f"running the model in {backend.dtype}")
        self.verdict = verdict = self.runner.trial(self.model, full=True)
        if verdict.outcome not in BUG_SHOWED:
            return self.in_words(title)
        self.model.check_repeats()
        tell("following it beside the original")
        self.follow = cache(partial(self._follow, record_original(self.model)))
        if excuse := _excuse(self.follow(backend), backend):
            self.verdict = replace(verdict, outcome="clean")
            summary = f"{title} agrees with the original, but for {excuse}: {verdict.detail}."
            return replace(self.in_words(title), summary=summary, rows=[])
        return self.in_words(title)

    def _follow(self, original: Original, variant: Eager) -> Trace:
        trace = self.runner.attempt(partial(follow, original, self.model, variant))
        return Trace(Verdict.of_death(trace)) if isinstance(trace, Died) else trace

    def locate(self, found: Diagnosis) -> Diagnosis:
        trace, notes = self.follow(self.backend), list(found.notes)
        if trace.culprit and trace.suspects and (first := trace.suspects[0]).index < trace.culprit.index:
            place = first.place.module or "the model"
            notes.append(f"Earlier errors, such as that of {first.op} in {place}, die away and do no harm.")
        rows = _rows(trace, self.verdict) or found.rows
        return replace(found, culprits=[_culprit(trace, self.verdict)], rows=rows, notes=notes)

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        if not (guilty := self.follow(self.backend).culprit):
            return None
        return _repro(Pieces(self.runner, self.model.graph(self.verdict.call, self.backend)), guilty)

    def remedy(self, found: Diagnosis) -> Diagnosis:
        model, follow = self.model, self.follow
        tell("measuring each element's noise")
        for expected in model.expected():  # here, or each trial below would do it again
            deque(expected.spread(next(iter(expected.eager)), self.backend.dtype), maxlen=0)

        def mends(variant: Eager) -> bool:
            tell("choosing the modules to keep in float32")
            return follow(variant).trial.outcome == "clean"

        variants = (
            search(replace(self.backend, **style))  # type: ignore[arg-type]
            for styles in (STYLES, LAST_STYLES)
            for search in (partial(_by_following, follow, mends), partial(_from_the_top, model, mends))
            for style in styles
        )
        for mended in filter(None, variants):
            code = pasted(model, mended)
            proof = self.runner.trial(model, code, full=True)
            # The proof is held to the same rule as the verdict, which lets a near tie fall either way.
            if proof.outcome == "wrong" and follow(mended).near_ties:
                proof = follow(mended).trial
            if proof.outcome == "clean":
                return replace(found, workaround=proven(code, _sentence(mended), proof))
        return found

    def last_words(self, found: Diagnosis) -> list[str]:
        return (
            [] if found.workaround else ["No set of modules mends it. Compute the guilty lines in float32."]
        )


def _excuse(trace: Trace, backend: Eager) -> str:
    if trace.trial.outcome == "clean" and trace.near_ties:
        return "a near tie (an argmax, a threshold or the like) that any rounding could tip"
    in_one_part = trace.trial.comparison and trace.trial.comparison.place
    if trace.trial.outcome == "wrong" and not (trace.culprit or in_one_part):
        return "rounding that builds up slowly" * (trace.trial.excess < GRADUAL.get(backend.dtype, 0))
    return ""


def _culprit(trace: Trace, verdict: Verdict) -> Culprit:
    if not (guilty := trace.culprit):
        return Culprit("", [], None, outcome=verdict.outcome, detail=verdict.detail, minimal=False)
    culprit = culprit_at(guilty.place, [guilty.op], guilty.detail, verdict.outcome)
    return replace(culprit, in_backward=guilty.in_backward)


def _rows(trace: Trace, verdict: Verdict) -> list[dict[str, object]]:
    def reading(each: Operation) -> Reading:
        # What an operation was given does not count as its own.
        is_own = each.made is not None and (each == trace.culprit or each.inherited <= 1)
        return Reading(each.made if is_own else None, each.inherited)

    return [
        row(
            each.place.module,
            f"backward of {each.op}" if each.in_backward else each.op,
            each.place.source,
            reading(each),
            verdict.outcome * (each == trace.culprit),
        )
        for each in trace.operations
    ]


def _repro(pieces: Pieces, guilty: Operation) -> Repro | None:
    """The guilty line alone if seeded values show the loss there, and otherwise the modules around it."""
    nodes, scope = pieces.graph.nodes, guilty.place.scope
    line = [node for node in nodes if (node.scope, node.source) == (scope, guilty.place.source)]
    around = [[node for node in nodes if module in node.scope] for module in reversed(scope[-3:])]
    fallback = None
    for group in dict.fromkeys(map(tuple, filter(None, [line, *around]))):
        if (trial := pieces.trial(group)).outcome in ("wrong", "crash"):
            # Shrunk to the one operation, a cancellation would need the user's own values.
            small = shrink(pieces, group, [node for node in line if node.op == guilty.op and node in group])
            for shown in dict.fromkeys(map(tuple, [small, group[: group.index(small[-1]) + 1]])):
                repro = write_repro(pieces, Fault(list(shown), trial, list(shown)))
                if repro and repro.confirmed and not repro.values_file:
                    return repro
                fallback = fallback if fallback and fallback.confirmed else repro
            if fallback and group != tuple(line):
                break
    return fallback


def _by_following(follow: Follow, mends: Mends, variant: Eager) -> Eager | None:
    """Keep the module of each culprit in turn."""
    while not mends(variant):
        guilty = follow(variant).culprit
        if not guilty or not guilty.place.module or set(guilty.place.scope) & set(variant.keep):
            return None
        module = guilty.place.module
        variant = replace(
            variant, keep=(*(x for x in variant.keep if not x.startswith(f"{module}.")), module)
        )
    return _without_spares(variant, variant.keep[:-1], mends)


def _from_the_top(model: TorchModel, mends: Mends, variant: Eager) -> Eager | None:
    """For a loss that several modules share: keep them all, then let go of whatever is not needed."""
    pending = [""]
    while pending:
        parent = pending.pop()
        children = [name for name in model.called_by(parent) if name not in variant.keep]
        finer = replace(variant, keep=(*(name for name in variant.keep if name != parent), *children))
        if children and mends(finer):
            variant = _without_spares(finer, children, mends)
            pending += [name for name in children if name in variant.keep]
    return variant if variant.keep else None


def _without_spares(variant: Eager, candidates: Sequence[str], mends: Mends) -> Eager:
    needed = without_spares(variant.keep, candidates, lambda keep: mends(replace(variant, keep=keep)))
    return replace(variant, keep=needed)


def _sentence(variant: Eager) -> str:
    names = ["the inputs"] * variant.inputs_stay_wide + [
        f"module {x}" if x.isdigit() else x for x in variant.keep
    ]
    listed = ", ".join(names) if len(names) <= 4 else f"{len(variant.keep)} modules"
    return f"Keep {listed} in float32."
