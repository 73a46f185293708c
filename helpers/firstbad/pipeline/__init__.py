"""A diagnosis from start to end: verdict, culprits, repro and workaround. It runs in a worker."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

from firstbad.backends.custom import Custom, with_the_models_settings
from firstbad.backends.decode import Decode
from firstbad.backends.eager import Eager
from firstbad.backends.inductor import Inductor
from firstbad.diagnosis import Diagnosis
from firstbad.diagnosis.files import private_words
from firstbad.errors import SetupError
from firstbad.pipeline.request import Request
from firstbad.pipeline.verdict import Method
from firstbad.records import BUG_SHOWED
from firstbad.search.contracts import Backend, Model
from firstbad.search.trials import Runner
from firstbad.workers import Pool, runs_in_place, tell

NO_REPRO = "No repro.py was written: the bug did not show without the model's own code."
NO_BUDGET = (
    "--budget is for an .onnx file in a narrower type than its --reference, such as int8 or float16. "
    "Name the original, or leave out the budget."
)
NO_EXPORT = (
    "A fresh export of the reference fails or is wrong, so its layers cannot be paired with the file's."
)
SAME_EXPORT = "A fresh export gives the same wrong result, so the fault was sought in that."
IN_PLACE = (
    "The builds ran in one process, with no time limit and no guard against a crash, "
    "since the model cannot be sent to a fresh one ({})."
)


def work_out(request: Request) -> Diagnosis:
    """On the way it tells its progress, the words to keep out of shared files, and the diagnosis so far."""
    with Pool(request.scratch, request.imports, cannot_send=runs_in_place()) as pool:
        pool.start(pool.size)
        tell("loading the model")
        model = request.load()
        compiled_with = getattr(model, "compiled_with", {})
        backend, notes = with_the_models_settings(request.backend, compiled_with, request.backend_is_named)
        backend.check()
        _use_the_scratch_folder(request.scratch, request.is_file)
        pool.warm_up = partial(_warm_up, backend, request.scratch, request.is_file)
        tell(private_words(model, backend))
        runner = Runner(backend, pool, 0, 0)

        def whole(found: Diagnosis) -> Diagnosis:
            unsent = [IN_PLACE.format(pool.cannot_send)] if pool.cannot_send else []
            all_notes = list(dict.fromkeys([*notes, *unsent, *found.notes]))
            return replace(found, full_builds=runner.full_builds, builds=runner.builds, notes=all_notes)

        for found in _passes(request, model, runner):
            tell(whole(found))
    return whole(found)


def _passes(request: Request, model: Any, runner: Runner) -> Iterator[Diagnosis]:
    """A model that was only left in train mode may be meant for inference, so by default it gets both."""
    modes = _modes(request, model, runner.backend)
    if request.is_against_torch and not model.export_is_right:
        yield from _without_a_right_export(request, model, runner)
        return
    backend, earlier = runner.backend, None
    for mode in modes:
        subject = model.in_mode(mode) if mode else model
        runner.pool.check = getattr(subject, "check_arrival", None)
        trains = bool(mode and mode.gradients)
        runner.backend = replace(backend, trains=trains) if isinstance(backend, Inductor) else backend
        with _method_for(request, subject)(request, subject, runner) as method:
            if trains:
                method.settings.enter_context(import_module("torch").inference_mode(False))
            if earlier and (reason := method.why_it_cannot_train()):
                yield replace(earlier, notes=[*earlier.notes, f"Gradients were not judged. {reason}"])
                return
            for found in _stages(method):
                if found.outcome == "clean" and mode is not modes[-1]:
                    earlier = found
                else:
                    yield found
        if found.outcome != "clean":
            return


def _without_a_right_export(request: Request, model: Any, runner: Runner) -> Iterator[Diagnosis]:
    """The file still gets its verdict. If it errs as a fresh export does, the exporter's fault is sought."""
    if model.conversions or request.budget is not None:
        raise SetupError(f"{NO_EXPORT} Give the .onnx file that this one was converted from as --reference.")
    with _method_for(request, model)(replace(request, verdict_only=True), model, runner) as method:
        *_, file = _stages(method)
    if file.outcome not in BUG_SHOWED or request.verdict_only:
        yield file
    elif not model.errs_like_the_export(runner):
        yield replace(file, notes=[*file.notes, f"The fault was not located. {NO_EXPORT}"])
    else:
        original = request.of_the_original()
        runner.backend = original.backend
        for found in _passes(original, model.original, runner):
            yield replace(found, model=file.model, summary=file.summary, notes=[*found.notes, SAME_EXPORT])


def _modes(request: Request, model: Any, backend: Backend) -> list[Any]:
    if request.gradients and (request.is_file or not backend.traits.can_train):
        raise SetupError(f"The backend {backend.name!r} has no backward pass. Leave out --gradients.")
    if request.is_file:
        return [None]
    from firstbad.subjects.torch.problem import Mode
    from firstbad.torch_compat import start_autograd

    is_training = backend.traits.can_train and model.is_training
    if not (is_training if request.gradients is None else request.gradients):
        return [None]
    start_autograd()
    if request.gradients:
        return [Mode(gradients=True, is_seeded=True)]
    # Nothing says that the user's own callable draws eager's random numbers.
    is_seeded = not isinstance(backend, Custom) or backend.takes_graphs
    return [Mode(is_seeded=is_seeded), Mode(gradients=True, is_seeded=is_seeded)]


def _stages(method: Method) -> Iterator[Diagnosis]:
    """Yields the diagnosis each time that it has grown."""
    request, runner, started = method.request, method.runner, time.monotonic()
    tell("running the reference")
    if refusal := method.check_reference():
        yield refusal
        return
    limit = request.timeout or _default_limit(method.model, time.monotonic() - started)
    runner.limit = runner.limit_of_a_part = limit
    yield (found := method.judge())
    if found.outcome not in BUG_SHOWED or request.verdict_only:
        return
    yield (found := method.locate(found))
    if request.locate_only or method.is_settled:
        return
    remedy = cache(partial(method.remedy, found))  # sought while the repro runs in a process of its own
    repro = method.repro(remedy)
    yield replace(found, repro=repro)
    found = remedy()
    lacks = [NO_REPRO] if not repro and method.has_repros else []
    yield replace(found, repro=repro, notes=[*found.notes, *lacks, *method.last_words(found)])


def _default_limit(model: Model, reference_seconds: float) -> int:
    """Seconds for one build. The reference's own time stands for the number of operations."""
    return round(300 + 100 * reference_seconds + 2e-6 * model.weight_count() + 10 * len(model.expected()))


def _method_for(request: Request, model: Any) -> type[Method]:
    """An .onnx file's never imports torch."""
    from firstbad.pipeline.compiled import Compiled

    if request.is_file and model.conversions:
        from firstbad.pipeline.lossy import Lossy

        return Lossy
    if request.budget is not None:
        raise SetupError(NO_BUDGET)
    if request.is_file:
        return Compiled
    from firstbad.pipeline.as_compiled import CompiledTorch
    from firstbad.pipeline.decoding import CachedDecoding
    from firstbad.pipeline.precision import NarrowDtype

    methods: dict[type, type[Method]] = {Decode: CachedDecoding, Eager: NarrowDtype}
    return methods.get(type(request.backend), CompiledTorch)


def _use_the_scratch_folder(scratch: object, is_file: bool) -> None:
    """So that nothing is left behind by a worker that is killed."""
    if not is_file:
        from firstbad.torch_compat import load_compilers

        load_compilers()
    if not runs_in_place():
        tempfile.tempdir = str(scratch)


def _warm_up(backend: Backend, scratch: object, is_file: bool) -> None:
    _use_the_scratch_folder(scratch, is_file)
    backend.warm_up()
