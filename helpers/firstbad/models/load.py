"""Every form of MODEL, as something that the search can work on."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from itertools import islice, takewhile
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstbad.errors import CALLS, SetupError, unknown
from firstbad.judge.leaves import is_array
from firstbad.judge.outcomes import shorten
from firstbad.models import existing, is_pretrained

if TYPE_CHECKING:
    import torch

    from firstbad.subjects.torch.problem import Call


FORMS = "file.py[:function], model.pt2, model.onnx, hf:ID or a saved Hugging Face folder"
INPUT_FORMS = "a tuple, a dict of keywords, or a list of those"


def load_torch(name: str) -> tuple[Any, Any]:
    """The model and inputs that a MODEL other than an .onnx file stands for."""
    if is_pretrained(name):
        from firstbad.models.hugging_face import load_pretrained

        return load_pretrained(name.removeprefix("hf:"))
    if script := re.fullmatch(r"(.+\.py)(?::(\w*))?", name, re.DOTALL):
        return _call_builder(existing(script[1]), script[2] or "build")
    if name.lower().endswith(".pt2"):
        return _load_program(existing(name))
    if Path(name).is_dir():
        raise SetupError(f"The folder {name} has no config.json. A MODEL is {FORMS}.")
    raise SetupError(f"{name} is not a MODEL. Give {FORMS}.")


def _call_builder(path: Path, function: str) -> tuple[Any, Any]:
    # Inside a package, it is imported as a part of that, so that its relative imports work.
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    name = ".".join([*(folder.name for folder in reversed(packages)), path.stem])
    if not all(map(str.isidentifier, name.split("."))) or name.partition(".")[0] in sys.modules:
        name = "firstbad_user_model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.parent))  # as `python file.py` does, so that it can import its neighbours
    sys.path[1:1] = [str(folder.parent) for folder in packages[-1:]]
    sys.argv[:] = [str(path)]
    if "." in name:
        module = _users_code(lambda: importlib.import_module(name), path)
    else:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        _users_code(lambda: spec.loader.exec_module(module), path)  # type: ignore[union-attr]
    if not callable(getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
        functions = [key for key in own if not isinstance(vars(module)[key], type)]
        raise unknown("function", function, functions, f"{path.name} needs one that returns (model, inputs).")
    built = _users_code(getattr(module, function), path)
    if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
        kinds = (
            f"({', '.join(type(each).__name__ for each in built)})"
            if isinstance(built, tuple)
            else type(built).__name__
        )
        raise SetupError(f"{function}() in {path.name} returned {kinds}. It must return (model, inputs).")
    return built[0], built[1]


def _users_code(run: Callable[[], Any], path: Path) -> Any:
    try:
        return run()
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = shorten(str(path)) + (f":{lines[-1]}" if lines else "")
        message = str(error).partition("\n")[0]
        raise SetupError(f"{place} raised {type(error).__name__}: {message}. Mend that first.") from error


def _load_program(path: Path) -> tuple[Any, Any]:
    import torch

    try:
        program = torch.export.load(path)
    except Exception as error:
        advice = "Save it with torch.export.save, from this release of torch."
        raise SetupError(f"{path.name} cannot be loaded ({type(error).__name__}). {advice}") from error
    return of_program(program)


def of_program(program: Any) -> tuple[Any, Any]:
    """An exported program's module, and its example with the dynamic dimensions marked."""
    import torch

    from firstbad.subjects.torch.problem import Call
    from firstbad.subjects.torch.state import fresh
    from firstbad.torch_compat import mark_dynamic

    if not program.example_inputs:
        return program.module(), None
    inputs = fresh(program.example_inputs)
    placeholders = {node.name: node for node in program.graph.nodes if node.op == "placeholder"}
    examples = torch.utils._pytree.tree_leaves(inputs)
    for name, example in zip(program.graph_signature.user_inputs, examples, strict=False):
        if isinstance(example, torch.Tensor):
            sizes = placeholders[name].meta["val"].shape
            mark_dynamic(example, [dim for dim, size in enumerate(sizes) if not isinstance(size, int)])
    return program.module(), Call(*inputs)


def as_module(model: Any) -> "torch.nn.Module":
    import torch

    from firstbad.subjects.torch.model import Uncompiled

    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if not callable(model):
        raise SetupError(f"A {type(model).__name__} is not a model. Give a torch.nn.Module or a function.")
    function = Uncompiled(model).model  # or the reference would be compiled too
    if isinstance(function, torch.nn.Module):
        return function

    class Function(torch.nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    Function.forward.written_as = function  # type: ignore[attr-defined]
    return Function().eval()


def _batches(source: Iterable[Any]) -> list[Any]:
    """A DataLoader gives a list for the arguments of a call, or a bare tensor. It may reuse their memory."""
    from firstbad.subjects.torch.state import fresh

    if hint := length_hint(source):
        CALLS.check(hint, "The iterable of inputs")
    batches = (fresh(each) for each in islice(source, CALLS.most + 1))
    return [tuple(x) if isinstance(x, list) else (x,) if is_array(x) else x for x in batches]


def as_calls(inputs: Any, kwargs: Mapping[str, Any] | None = None) -> list["Call"]:
    import torch

    from firstbad.subjects.torch.problem import Call

    def one(each: Any) -> Call:
        if isinstance(each, Call):
            return each
        if isinstance(each, Mapping):
            return Call((), {**each, **(kwargs or {})})
        if isinstance(each, tuple) or (isinstance(each, torch.Tensor) and each is inputs):
            return Call(tuple(each) if isinstance(each, tuple) else (each,), dict(kwargs or {}))
        what = type(each).__name__ if each is inputs else f"list of {type(each).__name__}"
        raise SetupError(f"The inputs are a {what}. They must be {INPUT_FORMS}.")

    is_one_call = isinstance(inputs, tuple | Mapping | str | bytes) or is_array(inputs)
    if isinstance(inputs, Iterable) and not (is_one_call or isinstance(inputs, list)):
        inputs = _batches(inputs)
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise SetupError(f"There are no inputs. Give {INPUT_FORMS}.")
    CALLS.check(len(inputs) if isinstance(inputs, list) else 1, "The list of inputs")
    calls = [one(each) for each in (inputs if isinstance(inputs, list) else [inputs])]
    order = list(calls[0].kwargs)  # an export takes its keywords in one order
    return [
        Call(call.args, {key: call.kwargs[key] for key in order})
        if call.kwargs.keys() == set(order)
        else call
        for call in calls
    ]
