"""A diagnosis from start to end. This runs in a process of its own."""

import tempfile
from dataclasses import replace
from importlib import import_module

from firstbad.backends.custom import with_the_models_settings
from firstbad.diagnosis import Diagnosis
from firstbad.diagnosis.files import private_words
from firstbad.pipeline.request import Request
from firstbad.search.trials import Lab
from firstbad.workers import Tell, can_fork


def work_out(request: Request, tell: Tell, verdict_only: bool) -> Diagnosis:
    """`tell` gets words on the progress, the words to keep out of shared files, and the diagnosis so far."""
    tell("loading the model")
    model = request.load()
    compiled_with = getattr(model, "compiled_with", {})
    backend, notes = with_the_models_settings(request.backend, compiled_with, request.backend_is_named)
    backend.check()
    lab = Lab(backend, tell)
    if can_fork():
        tempfile.tempdir = request.scratch
    tell(private_words(model, backend))
    tell("running the reference")
    if not request.causes:
        model.check_reference()
    elif refusal := request.causes.fails_in_eager(request, model):
        return refusal
    method = import_module(f"firstbad.pipeline.{lab.backend.method}")
    with lab.settings:
        for found in method.investigate(request, model, lab):
            diagnosis = replace(
                found, full_builds=lab.full_builds, builds=lab.builds, notes=[*notes, *found.notes]
            )
            tell(diagnosis)
            if verdict_only:
                break
    return diagnosis
