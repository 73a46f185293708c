"""An .onnx file in int8 or float16 against its original: the loss, the layers that cost most, and a mend."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from typing import Any

import numpy as np

from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError
from firstbad.judge.expected import Leaves
from firstbad.judge.loss import LOST, Loss, direction, loss_of
from firstbad.judge.outcomes import Failure, Verdict, shorten
from firstbad.pipeline.compiled import Compiled
from firstbad.pipeline.remedy import pasted
from firstbad.pipeline.verdict import notes_on_digits
from firstbad.records import MENDED, Culprit, Repro, Workaround
from firstbad.search.contracts import Backend
from firstbad.search.fewest import by_what_is_left, shortest_start, without_spares
from firstbad.subjects.onnx import expected_loss
from firstbad.subjects.onnx.conversions import ROUNDS, LossyPart, is_float, spelt_out
from firstbad.subjects.onnx.layers import Layer, Layers, Values
from firstbad.subjects.onnx.onnx_model import OnnxModel
from firstbad.subjects.onnx.pairing import Pairing
from firstbad.workers import Died, tell

STAGE = "conversion"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
RANKED_ON = 2  # calls
WITH_REASONS = 12  # layers
BACKENDS_SHARE = 3  # times the file's own loss. A backend that loses more is judged by itself
STANDS_OUT, LEAST_TO_BLAME = 3, 0.05  # times all the cheaper layers together, and as a relative error
FEW_KEPT = 6  # with no more than this, each is tried as a spare
MOST_PROOFS = 12
UNFELT, BEYOND_THE_WHOLE = 1e-5, 10  # a layer's cost, as it is and as a multiple of the file's loss
NEEDS_INPUTS = "The made-up inputs leave the range that this file was converted for. Pass --inputs."
HOLDS_WEIGHTS = f"{MENDED} holds your weights. Leave it out if you share the folder."


class Lossy(Compiled):
    """If the backend crashes on the file, or adds an error of its own, that is sought as for any other."""

    model: OnnxModel
    of_the_backend = False

    def judge(self) -> Diagnosis:
        tell("building the model")
        self.want = [each.eager for each in self.model.expected()]
        got = self._run(self.model)
        if isinstance(got, Verdict):
            return self._judge_the_backend(got)
        self.loss = loss = loss_of(got, self.want, self.model.feeds)
        self._take_apart()
        by_layers = self._outputs(0, self.layers.lossy)
        own, seen = (loss_of([each], self.want[:1], self.feeds) for each in (by_layers, got[0]))
        is_worse = not by_layers or seen.error > BACKENDS_SHARE * own.error + expected_loss.LEAST
        if is_worse and (found := self._judge_the_backend()).outcome != "clean":
            return found
        is_hidden = (
            bool(by_layers) and "float16" in self.model.conversions and own.error == np.inf > loss.error
        )
        self.loss = own if is_hidden else loss
        self.of_the_backend, self.has_repros = False, False
        self.verdict = Verdict("wrong" if self.faulty or not self._is_good(self.loss) else "clean")
        return self._in_words(is_hidden)

    def _run(self, model: OnnxModel, backend: Backend | None = None) -> list[Leaves] | Verdict:
        result = self.runner.attempt(partial(_results, model, backend or self.runner.backend))
        return Verdict.of_death(result) if isinstance(result, Died) else result

    def _judge_the_backend(self, failed: Verdict | None = None) -> Diagnosis:
        """Against the same file, unoptimised."""
        lossy, self.of_the_backend = self.model, True
        if failed and failed.outcome == "skipped":
            self.verdict = failed
            return self.in_words(self.runner.backend.title)
        self.model = OnnxModel(lossy.path, None, lossy.feeds)
        self.model.check_reference()
        found = super().judge()
        if found.outcome == "clean":
            if failed:
                raise SetupError(f"The file failed once with {failed.detail}, and then ran. Try again.")
            self.model = lossy
        return found

    def _take_apart(self) -> None:
        tell("pairing the layers of the two files")
        model = self.model
        has_clips = any(node.op == "Clip" for node in model.reference.nodes)
        ours, theirs = (spelt_out(net, has_clips) for net in (model.net, model.reference))
        pairing = Pairing(ours, theirs, model.reference_feeds[0])
        self.layers = layers = Layers(
            pairing.run({k: x.dtype for k, x in model.feeds[0].items() if is_float(x)})
        )
        self.feeds = [{k: feed[x] for k, x in model.their_inputs.items()} for feed in model.reference_feeds]
        self.exact = {name: pairing.values[theirs] for name, theirs in pairing.pairs.items()}
        _in_threads(LossyPart.prepare, list(layers.lossy_parts.values()))
        tell(f"checking {len(layers.lossy)} layers against their types and scales")
        checks = _in_threads(lambda layer: expected_loss.check(layers, layer, self.exact), layers.lossy)
        self.checks = dict(zip(layers.lossy, checks, strict=True))
        # One that the outputs never feel, or that would do far more harm than is seen, is a bad pair.
        most = BEYOND_THE_WHOLE * max(self.loss.cost, self.loss.of_the_answer)
        self.faulty = [
            layer
            for layer, check in self.checks.items()
            if check.is_a_fault
            and UNFELT < loss_of([self._outputs(0, [layer], self.exact)], self.want[:1]).cost <= most
        ]

    def _outputs(self, call: int, lossy: Collection[Layer], in_float: Values | None = None) -> Leaves:
        try:
            values = self.layers.run(self.feeds[call], {*lossy}, in_float)
        except Exception as error:
            Failure.of(error)  # raises a fault of the machine
            return {}  # such as an index that the loss put out of range
        return self.model.leaves_of([values[name] for name in self.model.names])

    @property
    def limit(self) -> float:
        return self.request.budget or LOST

    def _share(self, loss: Loss) -> float:
        """Of what is allowed."""
        return max(loss.error if self.request.budget else loss.of_the_answer, loss.wiped) / self.limit

    def _is_good(self, loss: Loss) -> bool:
        return self._share(loss) <= 1

    def _in_words(self, is_hidden: bool) -> Diagnosis:
        """An overflow `is_hidden` where the backend computes in float32 between the file's layers."""
        loss, budget, kinds = self.loss, self.request.budget, " and ".join(self.model.conversions)
        if self.faulty:
            says = f"has a fault that {kinds} cannot explain"
        elif budget is None:
            says = f"{'loses' if loss.is_lost else 'keeps'} the answer in {kinds}"
        else:
            says = f"is {'within' if self._is_good(loss) else 'over'} the budget of {budget:g} in {kinds}"
        found, title = self.in_words(""), self.runner.backend.title
        notes = [*self.model.notes(), *notes_on_digits(self.request, self.model, self.verdict)]
        if is_hidden:
            notes.append(
                f"Here {title} hides that overflow, since it computes more finely than the file says."
            )
        if not self.faulty:
            explained = f"{sum(not x.is_a_fault for x in self.checks.values())} of {len(self.checks)}"
            limit = f" With no --budget, a relative error of up to {LOST:g} passes." * (budget is None)
            notes.append(f"{explained} lossy layers lose what their types and scales explain.{limit}")
        where = "With each layer's result in its own type, as on a GPU" if is_hidden else f"On {title}"
        summary = f"{where}, the file {says}: {loss}."
        found = replace(found, summary=summary, detail=str(loss), error=loss.error, notes=notes, rows=[])
        found = replace(found, is_a_loss=not self.faulty)
        return found if self.request.verdict_only else self._ranked(found)

    @property
    def choosing(self) -> range:
        """The calls that layers are chosen by. The last third is held back for the proof."""
        count = len(self.feeds)
        return range(count - (count + 2) // 3 if count > 1 else 1)

    def _ranked(self, found: Diagnosis) -> Diagnosis:
        """A layer's cost is the error at the outputs when it alone is lossy."""
        layers, calls = self.layers, self.choosing[:RANKED_ON]
        tell(f"ranking {len(layers.lossy)} layers")
        exact = [self.exact, *(layers.run(self.feeds[call], ()) for call in calls[1:])]

        def measure(layer: Layer) -> tuple[Loss, np.ndarray]:
            got, want = [self._outputs(call, [layer], exact[call]) for call in calls], self.want[: len(calls)]
            return loss_of(got, want), direction(got, want)

        alone = dict(zip(layers.lossy, _in_threads(measure, layers.lossy), strict=True))
        self.costs = {layer: loss.cost for layer, (loss, _) in alone.items()}
        self.ranking = sorted(self.costs, key=lambda layer: -self.costs[layer])
        # Only small errors in floats add up. The other layers go back first, by their cost.
        is_large = {
            x: loss.cost > self.limit or bool(loss.mismatch and loss.cost) for x, (loss, _) in alone.items()
        }
        small = by_what_is_left({x: alone[x][1] for x in self.ranking if not is_large[x]})
        self.to_put_back = [*filter(is_large.get, self.ranking), *small]
        self.reason = cache(lambda layer: expected_loss.reason(layers, layer, self.exact))
        is_out_of_range = self.ranking and self.reason(self.ranking[0]).startswith(("clipping", "overflow"))
        if is_out_of_range and self.model.is_made_up and found.outcome == "wrong" and not self.faulty:
            raise SetupError(NEEDS_INPUTS)
        return replace(found, rows=self._rows(()))

    def _rows(self, kept: Collection[Layer]) -> list[dict[str, Any]]:
        return [
            {
                "module": layer.module,
                "operation": layer.main.op,
                "node": next(iter(self.layers.names_of(layer)), ""),
                "cost": self.costs[layer],
                "own error": self.checks[layer].error,
                "reason": self._why(layer) if at < WITH_REASONS or layer in self.faulty else "",
                "in float": layer in kept,
            }
            for at, layer in enumerate(self.ranking)
        ]

    def _why(self, layer: Layer) -> str:
        if layer in self.faulty:
            check = self.checks[layer]
            return f"a fault: it is off by {check.unexplained:.2g}, and rounding explains {check.allowed:.2g}"
        return self.reason(layer)

    def _standing_out(self) -> list[Layer]:
        cheaper = self._together(self.ranking)[1:]
        pairs = enumerate(zip(self.ranking, cheaper, strict=False), 1)
        ends = [end for end, (x, rest) in pairs if self.costs[x] > max(LEAST_TO_BLAME, STANDS_OUT * rest)]
        return self.ranking[: max(ends, default=0)]

    def _share_with(self, kept: Collection[Layer], calls: list[int]) -> float:
        """Of the limit. It stops at calls that are over it, and puts those first for the next time."""
        tell("choosing the layers to put back in float")
        lossy, share = {*self.layers.lossy} - {*kept}, 0.0
        for some in batched(list(calls), CORES):
            got = _in_threads(lambda call: self._outputs(call, lossy), some)
            want, feeds = ([each[call] for call in some] for each in (self.want, self.feeds))
            if (share := max(share, self._share(loss_of(got, want, feeds)))) > 1:
                calls.sort(key=lambda call: call not in some)
                break
        return share

    def _choose(self) -> tuple[Layer, ...]:
        """The costs say where to start, and which layers may be spare."""
        is_ruined, calls = self.request.budget is None and self.loss.is_lost, list(self.choosing)
        given = list(dict.fromkeys([*self.faulty, *(self._standing_out() if is_ruined else ())]))
        share = cache(lambda more: self._share_with([*given, *more], calls))
        others = [layer for layer in self.to_put_back if layer not in given]
        guess = int((self._together(others) > self.limit).sum())
        kept = shortest_start(others, lambda more: share(more) <= 1, guess)
        room = self.limit * max(1 - share(kept) ** 2, 0) ** 0.5
        spare = [x for x in kept[-2::-1] if len(kept) <= FEW_KEPT or self.costs[x] <= 2 * room]
        return (*given, *without_spares(kept, spare, lambda more: share(more) <= 1))

    def _with_more(self, fewest: int) -> tuple[Layer, ...]:
        """After a proof that failed. The calls that were held back now say how many, but never which."""
        others = [layer for layer in self.to_put_back if layer not in self.kept]
        kept, calls = (*self.kept, *others[:fewest]), list(range(len(self.feeds)))[::-1]
        more = shortest_start(others[fewest:], lambda more: self._share_with([*kept, *more], calls) <= 1, 0)
        return (*kept, *more)

    def _together(self, layers: Sequence[Layer]) -> np.ndarray:
        """For each of them, the error that it and those after it are likely to make."""
        squares = np.square(np.minimum([self.costs[each] for each in layers], 1e3))
        return np.sqrt(squares[::-1].cumsum()[::-1])

    def locate(self, found: Diagnosis) -> Diagnosis:
        if self.of_the_backend:
            return super().locate(found)
        self.kept = self._choose()
        return self._blaming(found)

    def _blaming(self, found: Diagnosis) -> Diagnosis:
        ruinous = [each for each in self._standing_out() if each in self.kept]
        blamed = [*self.faulty, *ruinous] or self.kept
        culprits = [self._culprit(layer) for layer in self.layers.lossy if layer in blamed]
        return replace(found, culprits=culprits, rows=self._rows(self.kept))

    def _culprit(self, layer: Layer) -> Culprit:
        main, why = layer.main, self._why(layer)
        ops = [node.op for node in layer.theirs or layer.ours if node.op not in ROUNDS and not node.is_view]
        detail = f"By itself it costs {self.costs[layer]:.2g} at the outputs" + f", through {why}" * bool(why)
        found = Culprit(layer.module, list(dict.fromkeys(ops)) or [main.op], None, detail=detail, stage=STAGE)
        if layer in self.faulty:  # no line is to blame for a loss
            found = replace(
                found, source=main.source and shorten(main.source), code=main.code, stage="model file"
            )
        return replace(found, cost=self.costs[layer])

    def repro(self, meanwhile: Callable[[], object]) -> Repro | None:
        """Seeded weights would have neither the loss nor the fault."""
        return super().repro(meanwhile) if self.of_the_backend else None

    def remedy(self, found: Diagnosis) -> Diagnosis:
        if self.of_the_backend:
            return super().remedy(found)
        for failed in range(MOST_PROOFS):
            tell(f"running the file with {len(self.kept)} layers in float")
            path = self.layers.mended(self.kept).save_whole(self.request.scratch / MENDED)
            if isinstance(got := self._run(self.model.with_file(path)), Verdict):
                return replace(found, notes=[*found.notes, f"The mended file fails, with {got.detail}"])
            if self._is_good(loss := loss_of(got, self.want, self.feeds)):
                files = {each.name: each.read_bytes() for each in self.request.scratch.glob("mended.*")}
                workaround, notes = self._workaround(got, loss, bool(failed)), [*found.notes, HOLDS_WEIGHTS]
                return replace(self._blaming(found), workaround=workaround, mended=files, notes=notes)
            if len(self.kept) == len(self.ranking):
                break
            self.kept = self._with_more(fewest=2**failed)
        least = f"Even with {len(self.kept)} of {len(self.costs)} layers in float, {loss}."
        return replace(found, notes=[*found.notes, least])

    def _workaround(self, got: Sequence[Leaves], loss: Loss, has_grown: bool) -> Workaround:
        kept = [layer for layer in self.layers.lossy if layer in self.kept]
        if not self.request.is_against_torch:
            names = [name for layer in kept for name in self.layers.names_of(layer)]
            advice = "The nodes to leave out of the conversion, as `nodes_to_exclude` or `node_block_list`."
        else:
            names, advice = [x.module or "" for x in kept], "The modules to leave out of the conversion."
        listed = json.dumps(list(dict.fromkeys(names)), ensure_ascii=False, indent=4)
        loading = pasted(self.model, self.runner.backend).pasted
        assert loading
        text = f'# {advice}\nkeep_in_float = {listed}\n\nmodel = "{MENDED}"\n\n{loading.text()}'
        sentence = f"{MENDED} has {len(kept)} of {len(self.costs)} layers back in float."
        if held_back := len(got) - len(self.choosing):
            unseen = loss_of(got[-held_back:], self.want[-held_back:]).error
            calls = "the last call" if held_back == 1 else f"the last {held_back} calls"
            sentence += f" On {calls}, which they were not chosen by, its error is {unseen:.2g}."
            sentence += " A shorter list failed that proof." if has_grown else ""
        return Workaround(text, True, sentence, loss.error)


def _results(model: OnnxModel, backend: Backend) -> list[Leaves] | Verdict:
    try:
        return list(model.run(backend))
    except Exception as error:
        failure = Failure.of(error)
        return Verdict("skipped" if failure.ending == "not run" else "crash", failure=failure)


def _in_threads[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """ONNX Runtime lets go of Python's lock. The threads end here, since a fork may follow."""
    with ThreadPoolExecutor(CORES) as threads:
        return list(threads.map(work, items))
