"""Once the faults are known: the stage at which they enter, and a proven workaround to paste."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from firstbad.backends.inductor import Inductor
from firstbad.judge.leaves import dtype_name, is_array
from firstbad.judge.outcomes import Verdict
from firstbad.records import Workaround
from firstbad.search.contracts import Backend, Model, Problem, Suspects, module_of
from firstbad.search.locate import Fault
from firstbad.search.recipe import Recipe
from firstbad.search.trials import Piece, Pieces, Runner
from firstbad.workers import tell

MOST_FULL_PROOFS = 6
NO_FAULT_SEEN = ("clean", "skipped")


def stage_of(runner: Runner, subject: Problem | Piece, bug: Verdict, is_full: bool) -> str | None:
    tell("finding the stage")
    undecided: list[str] = []
    for stage, variant in runner.backend.stages():
        trial = runner.trial(subject, variant, is_full) if variant else bug
        if trial.shows(bug):
            return " or ".join([*undecided, stage])
        # A later stage that passes clears the earlier ones. One that fails in another way clears nothing.
        passes = trial.outcome == "clean" or (trial.outcome, bug.outcome) == ("skipped", "crash")
        undecided = [] if passes else [*undecided, stage]
    return None


def work_around(
    pieces: Pieces, model: Model, faults: Sequence[Fault], stage: str | None
) -> Workaround | None:
    """The first of the backend's suggestions that makes the whole model `clean`."""
    runner = pieces.runner
    kinds = {fault.ops: fault for fault in faults if fault.module is None}
    small = [pieces.of(fault.shown_by) for fault in kinds.values()]

    def mended_by(variant: Backend) -> bool:
        return all(runner.trial(piece, variant).outcome in NO_FAULT_SEEN for piece in small)

    modules = [module_of(fault.nodes) if fault.module is None else fault.module for fault in faults]
    has_module = getattr(model, "has_module", lambda _: False)
    suspects = Suspects(
        stage=stage,
        modules=tuple(dict.fromkeys(name for name in modules if name is not None and has_module(name))),
        has_children=any(len(node.scope) > 1 for node in pieces.graph.nodes),
        lowered=tuple(
            dict.fromkeys(op for fault in faults for node in fault.nodes for op in (node.op, *node.lowered))
        ),
        values=tuple(value for fault in faults for node in fault.nodes for value in node.makes),
        mended_by=mended_by,
    )
    tell("looking for a workaround")
    for _, (sentence, variant) in zip(
        range(MOST_FULL_PROOFS), runner.backend.workarounds(suspects), strict=False
    ):
        tell("proving a workaround on the whole model")
        code = pasted(model, variant)
        proof = runner.trial(model, code, full=True)
        if (
            proof.outcome == "clean"
            or proof.outcome == "skipped"
            and _is_sound_so_far(runner, model, variant, faults)
        ):
            return proven(code, sentence, proof)
    return None


def _is_sound_so_far(runner: Runner, model: Model, variant: Backend, faults: Sequence[Fault]) -> bool:
    """With nothing to run on, the most that can be shown is that a crash is gone and the rest is right."""
    rest = variant.without_the_engine()
    crashes = all(fault.trial.outcome == "crash" for fault in faults)
    return bool(rest and crashes and runner.trial(model, rest, full=True).outcome == "clean")


def proven(backend: Backend, sentence: str, proof: Verdict) -> Workaround:
    assert backend.pasted
    return Workaround(backend.pasted.text(), proof.outcome == "clean", sentence, proof.error)


def pasted(model: Any, backend: Backend, first: Recipe | None = None) -> Backend:
    """The backend, built from text that reads only `model`, `args` and, if the user gave any, `kwargs`."""
    recipe = backend.recipe(model.form)
    if hasattr(model, "feeds"):  # an .onnx file
        before, reads = [_feeds(model.feeds)] if "calls" in recipe.reads else [], []
    else:
        before = [_plain_model(model, backend), *filter(None, [first]), _inputs(model, recipe.reads)]
        reads = ["args", "kwargs"] if model.form.has_keywords else ["args"]
    parts = [each for each in before if each.steps]
    whole = replace(
        recipe,
        steps=[*(line for each in parts for line in (*each.steps, "")), *recipe.steps],
        imports=[x for each in (*parts, recipe) for x in each.imports],
        helpers=[x for each in (*parts, recipe) for x in each.helpers],
    )
    return replace(backend, pasted=Recipe("compiled", [whole.text()], imports=(), reads=reads))


def _plain_model(model: Any, backend: Backend) -> Recipe:
    from firstbad.backends.snippets import as_module

    if hasattr(model.model.forward, "written_as") and not isinstance(backend, Inductor):
        return Recipe("model", [*model.uncompiling, "model = as_module(model)"], helpers=[as_module])
    return Recipe("model", model.uncompiling)


def _inputs(model: Any, reads: Sequence[str]) -> Recipe:
    from firstbad.backends.snippets import resized
    from firstbad.torch_compat import dynamic_dims

    example, lines = model.example(), []
    call = "(args, kwargs)" if example.kwargs else "(args, {})"
    if "kwargs" in reads and not example.kwargs:
        lines.append("kwargs = {}")
    if "dynamic_shapes" in reads:
        if example is not model.calls[0]:
            lines.append("# In `args`, no dynamic dimension may be 0 or 1: the export would fix it.")
        lines.append("shapes = torch.export.ShapesCollection()")
        for name, tensor in example.tensors().items():
            if dims := ", ".join(f"{dim}: torch.export.Dim.AUTO" for dim in dynamic_dims(tensor)):
                lines.append(f"shapes[{name}] = {{{dims}}}")
        lines.append(f"dynamic_shapes = shapes.dynamic_shapes(model, {call[1:]}")
    if "calls" not in reads:
        return Recipe("model", lines)
    # A recipe reads them only for the shapes that they span, so none of the user's values is written.
    first = {name: tensor.shape for name, tensor in example.tensors().items()}
    tensors = [each.tensors() for each in model.calls]
    varying = [name for name in first if any(name in x and x[name].shape != first[name] for x in tensors)]
    if not varying:
        return Recipe("model", [*lines, f"calls = [{call}]"])
    shapes = (", ".join(f"id({x}): {tuple(each[x].shape)}" for x in varying if x in each) for each in tensors)
    calls = [f"    resized({call}, {{{each}}})," for each in dict.fromkeys(shapes)]
    return Recipe("model", [*lines, "calls = [", *calls, "]"], helpers=[resized])


def _feeds(feeds: list[dict[str, Any]]) -> Recipe:
    def source(feed: dict[str, Any]) -> str:
        arrays = {name: x for name, x in feed.items() if is_array(x)}
        return ", ".join(f"{k!r}: numpy.ones({tuple(x.shape)}, {dtype_name(x)!r})" for k, x in arrays.items())

    calls = [f"    {{{each}}}," for each in dict.fromkeys(map(source, feeds))]
    return Recipe("model", ["calls = [", *calls, "]"], ["import numpy"])
