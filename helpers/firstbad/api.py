"""`diagnose` and `assert_clean`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import Any

from firstbad.backends import backend_for
from firstbad.backends.eager import Eager
from firstbad.diagnosis import Diagnosis
from firstbad.errors import SetupError, unknown
from firstbad.models import is_onnx
from firstbad.pipeline import work_out
from firstbad.pipeline.request import Request
from firstbad.report.status import Status
from firstbad.search.contracts import Backend
from firstbad.workers import Died, Pool, scratch_folder

DTYPES = ("float32", "float16", "bfloat16", "float64")
SHORTEST_SILENCE, LONGEST_SILENCE = 60, 3600  # seconds for loading the model, or for one run of it in eager


def diagnose(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Callable[..., Any] | Backend | None = None,
    dtype: Any = None,
    reference: Any = None,
    inputs: str | Path | None = None,
    steps: int | None = None,
    cache: str | None = None,
    loop: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    locate_only: bool = False,
    verdict_only: bool = False,
    gradients: bool | None = None,
    budget: float | None = None,
    timeout: float | None = None,
    progress: bool = True,
) -> Diagnosis:
    """Is `model` wrong or crashing on `backend`, and if so where, and how can it ship?

    model: a torch.nn.Module, a function, or a MODEL as the command line takes it.
    args: a tuple, a dict of keywords, or a list of those to try in order on one dynamic build.
        A DataLoader or another iterable of batches counts as such a list.
    backend: "inductor" (the default), "aot-inductor", "export", "onnxruntime", "tensorrt", "torch-tensorrt",
        "decode", "eager", or your own callable. That takes (model), (model, args) or
        (model, args, kwargs), and returns what to call instead.
    options: for torch.compile, its `backend`, `mode`, `dynamic` and `fullgraph` and any of Inductor's own.
        They add to those of a model that is already compiled. For "tensorrt", the builder's settings,
        and for "torch-tensorrt", those of its `compile`.
    dtype: cast the model and its inputs first. "eager" judges that cast against the original.
    steps, cache, loop: for "decode". `cache` is "static" or "dynamic". `loop(model, *args, **kwargs)` is
        your own decoding loop.
    reference, inputs: the MODEL or torch model to judge an .onnx file by, and a file of inputs.
    locate_only: stop at the culprits, with no stage, workaround or repro.
    verdict_only: stop even before those.
    gradients: judge the backward pass too. By default it is, for a model in train mode.
    budget: the largest relative error that an int8 or float16 file may have against its reference.
    timeout: the seconds that one build may take. By default, at least 300, and more for a large model.

    The work is done in other processes, so the model, its inputs and torch's state stay as they are.
    Bad input, a random model and one that fails in eager give the outcome `error`, with the reason.
    """
    started = time.monotonic()
    latest = Diagnosis("error", "", backend=backend if isinstance(backend, str) else "")
    private: frozenset[str] = frozenset()
    with Status(progress) as status, scratch_folder() as scratch:

        def listen(news: str | frozenset[str] | Diagnosis | None) -> None:
            nonlocal latest, private
            if isinstance(news, frozenset):
                private = news
            elif isinstance(news, str):
                status.show(news)
                # A second's work, done while the worker is busy. An interrupt in it would spoil a kernel.
                if not (status.in_notebook or verdict_only):
                    import_module("firstbad.report.plots")
                    import_module("firstbad.report.pages")
            elif news:
                latest = news
            else:
                status.tick()

        try:
            dtype = _dtype_name(dtype)
            chosen = backend_for(
                backend, is_onnx(model), steps=steps, cache=cache, loop=loop, options=options or None
            )
            if isinstance(chosen, Eager):
                chosen = replace(chosen, dtype=dtype or chosen.dtype)
                chosen.check()
            if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
                raise SetupError(f"The timeout is a number of seconds above 0, not {timeout!r}.")
            if budget is not None and not (isinstance(budget, Real) and 0 < budget < 1):
                raise SetupError(
                    f"The budget is a share between 0 and 1, such as 0.02 for 2%, not {budget!r}."
                )
            how = bool(backend), locate_only, verdict_only, timeout, gradients, budget and float(budget)
            request = Request(model, args, kwargs, chosen, dtype, reference, inputs, scratch, *how)
            if absent := request.absent():
                return replace(latest, outcome="skipped", summary=absent)
            patience = max(SHORTEST_SILENCE, 4 * timeout) if timeout else LONGEST_SILENCE
            with Pool(scratch) as pool:
                (result,) = pool.run([partial(work_out, request)], patience, listen)
        except SetupError as error:
            result = _interrupted(latest, str(error))
    if isinstance(result, Died) and result.waited:
        result = _interrupted(
            latest,
            f"It hung for {result.waited:g} s while {status.doing}. If that is only slow, raise --timeout.",
        )
    elif isinstance(result, Died):
        result = _interrupted(latest, f"The process died ({result.cause}) while {status.doing}.")
    return replace(result, private=private, seconds=round(time.monotonic() - started, 1))


class NotClean(AssertionError):
    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(diagnosis)
        self.diagnosis = diagnosis


def assert_clean(
    model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Diagnosis:
    """`diagnose`, for a test. Any other outcome raises an AssertionError, whose `diagnosis` says why."""
    __tracebackhide__ = True
    diagnosis = diagnose(model, args, kwargs, **{"progress": False, **options})
    if diagnosis.outcome != "clean":
        raise NotClean(diagnosis)
    return diagnosis


def _dtype_name(dtype: Any) -> str | None:
    name = str(dtype).removeprefix("torch.") if dtype else None
    if name and name not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    return name


def _interrupted(latest: Diagnosis, reason: str) -> Diagnosis:
    """A verdict that was reached stands, even if the search after it was cut short."""
    if latest.summary:
        return replace(latest, notes=[*latest.notes, f"The search ended early. {reason}"])
    return replace(latest, summary=reason)
