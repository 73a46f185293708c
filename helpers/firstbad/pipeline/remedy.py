"""Once the faults are known: the stage at which they enter, and a proven workaround to paste."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from firstbad.backends.inductor import Inductor
from firstbad.judge.leaves import dtype_name, is_array
from firstbad.records import Workaround
from firstbad.search.contracts import Backend, Model, Suspects, module_of
from firstbad.search.locate import Fault
from firstbad.search.trials import Bench, Lab

MOST_FULL_PROOFS = 6
NO_FAULT_SEEN = ("clean", "skipped")


def stage_of(bench: Bench, model: Model, fault: Fault) -> str | None:
    lab = bench.lab
    lab.say("finding the stage")
    stands_alone = fault.module is None and bench.trial(fault.nodes).shows(fault.trial)
    make = bench.maker(fault.nodes) if stands_alone else model.part(fault.module or "")
    undecided: list[str] = []
    for stage, variant in lab.backend.stages():
        trial = lab.trial(make, variant, full=not stands_alone and not fault.module)
        if trial.shows(fault.trial):
            return " or ".join([*undecided, stage])
        # A later stage that passes clears the earlier ones. One that fails in another way clears nothing.
        passes = trial.outcome == "clean" or (trial.outcome, fault.trial.outcome) == ("skipped", "crash")
        undecided = [] if passes else [*undecided, stage]
    return " or ".join([*undecided, lab.backend.last_stage]) if lab.backend.last_stage else None


def work_around(
    bench: Bench,
    model: Model,
    faults: Sequence[Fault],
    stage: str | None,
    pasted: Callable[[Backend], Backend],
) -> Workaround | None:
    """The first of the backend's suggestions that makes the whole model `clean`.

    `pasted` turns a suggestion into the very text that the user is given.
    """
    lab = bench.lab
    kinds = {tuple(node.op for node in fault.nodes): fault for fault in faults if fault.module is None}
    small = [bench.maker(fault.shown_by) for fault in kinds.values()]

    def mended_by(variant: Backend) -> bool:
        return all(lab.trial(make, variant).outcome in NO_FAULT_SEEN for make in small)

    modules = [module_of(fault.nodes) if fault.module is None else fault.module for fault in faults]
    suspects = Suspects(
        stage=stage,
        modules=tuple(dict.fromkeys(name for name in modules if name is not None and model.has_module(name))),
        has_children=any(len(node.scope) > 1 for node in bench.graph.nodes),
        lowered=tuple(
            dict.fromkeys(op for fault in faults for node in fault.nodes for op in (node.op, *node.lowered))
        ),
        values=tuple(value for fault in faults for node in fault.nodes for value in node.makes),
        mended_by=mended_by,
    )
    lab.say("looking for a workaround")
    for _, (sentence, variant) in zip(
        range(MOST_FULL_PROOFS), lab.backend.workarounds(suspects), strict=False
    ):
        lab.say("proving a workaround on the whole model")
        code = pasted(variant)
        proof = lab.trial(lambda: model, code, full=True)
        if (
            proof.outcome == "clean"
            or proof.outcome == "skipped"
            and _is_sound_so_far(lab, model, variant, faults)
        ):
            return Workaround(code.recipe(model.is_dynamic), proof.outcome == "clean", sentence, proof.error)
    return None


def _is_sound_so_far(lab: Lab, model: Model, variant: Backend, faults: Sequence[Fault]) -> bool:
    """With nothing to run on, the most that can be shown is that a crash is gone and the rest is right."""
    rest = variant.without_the_engine()
    crashes = all(fault.trial.outcome == "crash" for fault in faults)
    return bool(rest and crashes and lab.trial(lambda: model, rest, full=True).outcome == "clean")


# A recipe as code to paste. It reads only `model`, `args` and, if the user gave any, `kwargs`.

AS_A_MODULE = """class AsModule(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return function(*args, **kwargs)


function, model = model, AsModule().eval()"""
RESIZED = """def resized(shapes):
    resize = lambda x: x.new_zeros(shapes[id(x)]) if id(x) in shapes else x
    return torch.utils._pytree.tree_map_only(torch.Tensor, resize, (args, kwargs))

"""


@dataclass(frozen=True)
class _Pasted:
    """Builds from the text alone, with only the names that a user has. In all else it is the backend."""

    backend: Backend
    text: str

    def recipe(self, dynamic: bool) -> str:
        return self.text

    def build(self, model: Any, args: Any = (), kwargs: Any = None, **_: Any) -> Any:
        names = {
            "model": _function_of(model) or model,
            "args": args,
            **({"kwargs": kwargs} if kwargs else {}),
        }
        exec(self.text, names)
        return names["compiled"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


def pasted(model: Any, backend: Backend, first: str = "") -> Backend:
    """The backend with a recipe that defines all else that it reads. `first` is code to run before it."""
    recipe = backend.recipe(model.is_dynamic)
    reads = _read_at_the_top(recipe)
    if hasattr(model, "feeds"):  # an .onnx file
        package, before = "numpy", [_feeds(model.feeds)] if "calls" in reads else []
    else:
        package, before = "torch", [*_plain_model(model, backend), first, *_inputs(model, reads)]
    pieces = [*filter(None, before), recipe]
    if len(pieces) > 1:
        header = f"import {package}\n\n"
        pieces = [header.strip(), *(piece.removeprefix(header) for piece in pieces)]
    return cast("Backend", _Pasted(backend, "\n\n".join(pieces)))


def _read_at_the_top(code: str) -> set[str]:
    statements = [x for x in ast.parse(code).body if not isinstance(x, ast.FunctionDef | ast.ClassDef)]
    return {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}


def _function_of(module: Any) -> Any:
    """The user's function, if the module only wraps one."""
    return getattr(getattr(module, "forward", None), "written_as", None)


def _plain_model(model: Any, backend: Backend) -> list[str]:
    needs_a_module = _function_of(model.model) and not isinstance(backend, Inductor)
    return ["\n".join(model.uncompiling), AS_A_MODULE if needs_a_module else ""]


def _inputs(model: Any, reads: set[str]) -> list[str]:
    from firstbad.torch_compat import dynamic_dims

    example, lines = model.example(), []
    if reads & {"kwargs", "dynamic_shapes", "calls"} and not example.kwargs:
        lines.append("kwargs = {}")
    if "dynamic_shapes" in reads and not model.is_dynamic:
        lines.append("dynamic_shapes = None")
    elif "dynamic_shapes" in reads:
        if example is not model.calls[0]:
            lines.append("# In `args`, no dynamic dimension may be 0 or 1: the export would fix it.")
        lines.append("shapes = torch.export.ShapesCollection()")
        for name, tensor in example.tensors().items():
            if dims := ", ".join(f"{dim}: torch.export.Dim.AUTO" for dim in dynamic_dims(tensor)):
                lines.append(f"shapes[{name}] = {{{dims}}}")
        lines.append("dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs)")
    if "calls" in reads:
        lines += _calls(model)
    return ["\n".join(lines)]


def _calls(model: Any) -> list[str]:
    """A recipe reads them only for the shapes that they span, so none of the user's values is written."""
    first = {name: tensor.shape for name, tensor in model.example().tensors().items()}
    tensors = [call.tensors() for call in model.calls]
    varying = [name for name in first if any(name in x and x[name].shape != first[name] for x in tensors)]
    if not varying:
        return ["calls = [(args, kwargs)]"]
    shapes = (", ".join(f"id({x}): {tuple(each[x].shape)}" for x in varying if x in each) for each in tensors)
    calls = [f"    resized({{{each}}})," for each in dict.fromkeys(shapes)]
    return ["", "", RESIZED, "calls = [", *calls, "]"]


def _feeds(feeds: list[dict[str, Any]]) -> str:
    def source(feed: dict[str, Any]) -> str:
        arrays = {name: x for name, x in feed.items() if is_array(x)}
        return ", ".join(f"{k!r}: numpy.ones({tuple(x.shape)}, {dtype_name(x)!r})" for k, x in arrays.items())

    return "\n".join(["calls = [", *(f"    {{{each}}}," for each in dict.fromkeys(map(source, feeds))), "]"])
