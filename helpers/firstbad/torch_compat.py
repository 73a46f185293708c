"""Private torch settings that several parts need, for torch 2.5 to 2.16."""

import inspect
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch

OpOverload, OpPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
COMPILE_ARGUMENTS = ("backend", "mode", "dynamic", "fullgraph")  # any other option is the backend's
# The modules whose frames stand between the user's call and a compiled function.
PASSING_ON = (
    "torch.nn.modules.",
    "torch._dynamo.eval_frame",
    "torch.utils._contextlib",
    "torch.amp.",
    "torch.nn.parallel.",
)


@contextmanager
def no_cached_graphs() -> Iterator[None]:
    """Make Inductor's passes run. Its caches know nothing of patches, and would answer for other code."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    torch._dynamo.reset()
    try:
        with (
            inductor_config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
            autograd_config.patch(enable_autograd_cache=False),
        ):
            yield
    finally:
        torch._dynamo.reset()


@contextmanager
def new_graph_caches() -> Iterator[None]:
    """Leave the caches on, as in the user's program, but start them empty and keep nothing in them.

    A file that is named by the hash of its own source cannot go stale. So kernels, headers and the probes
    of the compiler stay in the usual folder, and are built only once.
    """
    from torch._inductor import codecache, config

    usual, locks, path_of = codecache.cache_dir(), codecache.get_lock_dir(), codecache.get_path

    def in_the_usual_folder(basename: str, extension: str, specified_dir: str = "") -> Any:
        return path_of(basename, extension, specified_dir or f"{usual}/{basename[1:3]}")

    triton = os.environ.get("TRITON_CACHE_DIR", f"{usual}/triton/0")
    torch._dynamo.reset()
    try:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            _environment(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=triton),
            patch.multiple(codecache, get_path=in_the_usual_folder, get_lock_dir=lambda: locks),
            config.patch(fx_graph_remote_cache=False),
        ):
            yield
    finally:
        torch._dynamo.reset()


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """`patch.dict` would empty the whole environment for a moment, under the feet of other threads."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@dataclass
class DynamoUse:
    asked: bool = False  # torch.compile was called
    graphs_run: int = 0
    hit_the_limit: bool = False  # it refused to compile some code again, and ran that in eager


@contextmanager
def watching_dynamo(use: DynamoUse) -> Iterator[None]:
    from torch._dynamo import convert_frame
    from torch._dynamo.output_graph import OutputGraph

    is_new = hasattr(convert_frame, "exceeds_recompile_limit")  # from 2.7
    limit = "exceeds_recompile_limit" if is_new else "exceeds_cache_size_limit"
    optimize, compile_graph = torch._dynamo.optimize, OutputGraph.call_user_compiler
    exceeds = getattr(convert_frame, limit)

    def asking(*args: Any, **kwargs: Any) -> Any:
        use.asked = True
        return optimize(*args, **kwargs)

    def compiling(*args: Any, **kwargs: Any) -> Any:
        graph = compile_graph(*args, **kwargs)

        @wraps(graph, assigned=())
        def counted(*inputs: Any) -> Any:
            use.graphs_run += 1
            return graph(*inputs)

        vars(counted).pop("_torchdynamo_orig_callable", None)  # or torch 2.8 would call that in its place
        return counted

    def exceeding(*args: Any, **kwargs: Any) -> Any:
        answer = exceeds(*args, **kwargs)
        use.hit_the_limit |= answer[0]
        return answer

    with (
        patch.object(torch._dynamo, "optimize", asking),
        patch.object(OutputGraph, "call_user_compiler", compiling),
        patch.object(convert_frame, limit, exceeding),
    ):
        yield


def recompile_limit(most: int) -> Any:
    """A context in which Dynamo compiles the same code up to that many times."""
    name = "recompile_limit" if hasattr(torch._dynamo.config, "recompile_limit") else "cache_size_limit"
    return torch._dynamo.config.patch({name: most, f"accumulated_{name}": most})


def compile_settings(compiled: Any) -> dict[str, Any] | None:
    """What torch.compile was given, with its `options` among the rest. None if it did not make this."""
    function = getattr(compiled, "__func__", compiled)
    if isinstance(compiled, torch.nn.Module):
        context = vars(compiled).get("dynamo_ctx")
    elif inspect.isfunction(function) and hasattr(function, "_torchdynamo_orig_callable"):
        context = inspect.getclosurevars(function).nonlocals.get("self")
    else:
        return None
    return _settings_of(context)


def compile_arguments(options: Mapping[str, Any]) -> dict[str, Any]:
    """Such settings as the keywords of torch.compile, which takes a mode or options but not both."""
    arguments = {name: x for name, x in options.items() if name in COMPILE_ARGUMENTS}
    own = {name: x for name, x in options.items() if name not in COMPILE_ARGUMENTS}
    if own and "mode" in arguments and arguments.get("backend", "inductor") == "inductor":
        own = inductor_modes()[arguments.pop("mode") or "default"] | own
    return {**arguments, "options": own} if own else arguments


def inductor_modes() -> dict[str, dict[str, Any]]:
    return import_module("torch._inductor").list_mode_options()


def inductor_options() -> list[str]:
    return import_module("torch._inductor").list_options()


def config_default(config: Any, name: str) -> Any:
    entry = config._config.get(name)
    return entry.default if hasattr(entry, "default") else config._default.get(name)  # the second is 2.5's


def compiler_stance() -> str:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return getattr(getattr(frames, "_stance", None), "stance", "default")


def load_compilers() -> None:
    """Inductor settles on its folder now, or it would keep its headers and kernels in a temporary one."""
    import_module("torch._dynamo")
    import_module("torch._inductor.codecache").cache_dir()


def outside_torch_function_mode() -> Any:
    """A context without the innermost mode, as inside that mode's own handler."""
    return torch.overrides._pop_mode_temporarily()


def eagers_random_numbers() -> Any:
    """A context in which Inductor draws from torch's generator, and not from one of its own."""
    return import_module("torch._inductor.config").patch(fallback_random=True)


def start_autograd() -> None:
    """Before any compiling. That makes up GPUs, and autograd would start a thread for each."""
    with torch.inference_mode(False), torch.enable_grad():
        torch.zeros((), requires_grad=True, device="cpu").backward()


def crashes_are_raised() -> Any:
    """A context in which Dynamo does not fall back to eager."""
    return torch._dynamo.config.patch(suppress_errors=False)


def has_decomposition(op: Any) -> bool:
    return bool(import_module("torch._decomp").get_decompositions([op]))


def registered_in(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own tables of parameters and of buffers."""
    return module._parameters, module._buffers


def compiled_entry() -> CodeType:
    """The code that each call of a compiled function or module starts in."""
    inner = torch._dynamo.eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    return next(x for x in inner if isinstance(x, CodeType) and x.co_name in ("compile_wrapper", "_fn"))


def compiled_call(frame: FrameType) -> tuple[Any, dict[str, Any]] | None:
    """What a frame of that code calls, and its settings. None if the call is torch's own, as in cond."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__", "").startswith(PASSING_ON):
        caller = caller.f_back
    settings, function = _settings_of(frame.f_locals["self"]), frame.f_locals["fn"]
    if settings is None or (caller and caller.f_globals.get("__name__", "").startswith("torch.")):
        return None
    while getattr(function, "__globals__", None) is vars(torch._dynamo.external_utils):
        function = inspect.getclosurevars(function).nonlocals["fn"]  # a frame put around one of torch's own
    return function, settings


def never_compiled(function: Any) -> Any:
    return torch._disable_dynamo(function)


def not_compiling() -> Any:
    """A context in which compiled functions run in eager. torch 2.5 has none, but skips them under a mode."""
    has_stances = hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if has_stances else nullcontext()


def _settings_of(context: Any) -> dict[str, Any] | None:
    if not isinstance(context, torch._dynamo.eval_frame.OptimizeContext):
        return None
    backend: Any = context.callback
    fullgraph = getattr(context, "fullgraph", False)
    links = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")  # the second up to 2.8
    while inner := next((vars(backend)[x] for x in links if x in getattr(backend, "__dict__", ())), None):
        fullgraph, backend = fullgraph or getattr(backend, "_one_graph", False), inner
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        modes = inductor_modes().items()  # only a mode's options are kept, not its name
        given = next(({"mode": name} for name, x in modes if x and x == backend.config), backend.config)
    elif isinstance(backend, torch._TorchCompileWrapper):
        is_listed = backend.compiler_name in torch._dynamo.list_backends(())
        is_named = is_listed and torch._dynamo.lookup_backend(backend.compiler_name) is backend.compiler_fn
        given = {"backend": backend.compiler_name if is_named else backend.compiler_fn}
        given |= {"mode": backend.kwargs.get("mode"), **backend.kwargs.get("options", {})}
    else:  # from torch._dynamo.optimize
        given = {"backend": backend}
    given = {**given, "dynamic": getattr(backend, "dynamic", None), "fullgraph": fullgraph or None}
    return {name: value for name, value in given.items() if value is not None}


@contextmanager
def as_if(*activities: str) -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` or `is_exporting()` true, as a tracer does."""
    with ExitStack() as flags:
        for name in activities:
            if hasattr(torch.compiler, "_session_flags"):  # from 2.16, each thread has its own
                flag = torch.compiler._session_flags(getattr(torch.compiler, f"_IS_{name.upper()}"))
            else:
                flag = patch.object(torch.compiler, f"_is_{name}_flag", True, create=True)
            flags.enter_context(flag)
        yield


def forget_pytree_classes(kinds: Iterable[type]) -> None:
    for kind in filter(torch.utils._pytree.SUPPORTED_NODES.get, kinds):
        torch.utils._pytree._deregister_pytree_node(kind)


def named_arguments(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def custom_op_kernels(name: str) -> list[Any]:
    """The real and fake functions of an operation made with `torch.library.custom_op`, as in "mine.scale"."""
    definition = torch._library.custom_ops.OPDEFS.get(name.replace(".", "::"))
    return list(filter(None, (definition._init_fn, definition._abstract_fn))) if definition else []


def dynamic_dims(tensor: torch.Tensor) -> list[int]:
    """The dimensions marked by `mark_dynamic` or `maybe_mark_dynamic`."""
    marks = (
        getattr(tensor, name, ()) for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")
    )
    return sorted({dim % tensor.ndim for dims in marks for dim in dims})


def mark_dynamic(tensor: torch.Tensor, dims: Iterable[int]) -> torch.Tensor:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


def unmark(tensors: Iterable[torch.Tensor]) -> None:
    """Undo `mark_dynamic` above. A mark would overrule torch.compile's `dynamic=False`."""
    for tensor in tensors:
        vars(tensor).pop("_dynamo_weak_dynamic_indices", None)


def is_in_marked_range(tensor: torch.Tensor, dim: int, size: int) -> bool:
    """Is that size within the `min` and `max` that torch's `mark_dynamic` was given?"""
    ranges = [each for each in getattr(tensor, "_dynamo_dynamic_range", ()) if each.dim % tensor.ndim == dim]
    return all((each.min or 0) <= size <= (each.max or size) for each in ranges)


def forget_compile_threads() -> None:
    """A fork inherits Inductor's thread pool without its threads, and would wait on it for ever."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()
