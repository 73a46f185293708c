"""torch's own objects on their way to a fresh process: storages, operations, graphs and compiled code."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from firstbad.errors import SetupError
from firstbad.torch_compat import OpOverload, OpPacket, compile_arguments, compile_settings
from firstbad.torch_settings import Settings, own_random_state
from firstbad.workers import Died
from firstbad.workers.sending import SMALLEST_MAPPED, Sender, remember

OF_A_DEFINITION = ("_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")
KEPT_OF_A_NODE = ("nn_module_stack", "stack_trace")
HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")  # a pickle drops them
OF_THE_TRACER = ("_graph", "meta", "shape_env", "range_constraints")
# By its file: each storage that is on a GPU already, with its checksum. Work may have written to it.
_on_the_gpu: dict[Path, tuple[Any, list[int]]] = {}
_wanted: set[Path] = set()  # by the latest work


def run(work: Callable[[], Any], settings: Settings) -> tuple[str, Any]:
    """The kind of message, and the result. It is the last of a worker that the work has spoilt."""
    for path in _on_the_gpu.keys() - _wanted:
        del _on_the_gpu[path]
    _wanted.clear()
    try:
        with settings.in_a_worker():
            result = work()
    except Exception:
        if not (result := _poison()):
            raise
    if poison := _poison():
        return "last result", poison
    return "result" if settings.numbers_hold() else "last result", result


@contextlib.contextmanager
def in_place() -> Iterator[None]:
    """Around work that could not be sent."""
    try:
        with own_random_state():
            yield
    finally:
        if poison := _poison():
            raise SetupError(f"A build has spoilt the GPU for this process ({poison.cause}). Restart it.")


def _poison() -> Died | None:
    """After a failed assert or a bad address, each later call on the GPU raises the same error."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:
        return Died(str(error).partition("\n")[0], error=type(error).__name__)
    return None


def reduce(value: Any, sender: Sender) -> Any:
    """As `__reduce__` answers, or None to leave it to cloudpickle."""
    kind = type(value)
    if kind is torch.storage.TypedStorage:
        return _typed, (value._untyped_storage, value.dtype)
    if kind is torch.UntypedStorage and value.device.type != "meta":
        as_bytes = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
        if value.nbytes() < SMALLEST_MAPPED:
            return _copied, (as_bytes.numpy(force=True).tobytes(), value.device)
        path = sender.file_of(value, lambda path: as_bytes.numpy(force=True).tofile(path))
        return _mapped, (path, value.device)
    if issubclass(kind, OpOverload | OpPacket):
        return _torch_attribute, (f"ops.{value}",)
    if kind is torch._ops._OpNamespace:
        return _torch_attribute, (f"ops.{value.name}",)
    if issubclass(kind, torch.Tensor) and any(hooks := [getattr(value, name, None) for name in HOOKS]):
        return *value.__reduce_ex__(5)[:2], [list((x or {}).values()) for x in hooks], None, None, _add_hooks
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return _torch_attribute, (f"ops.higher_order.{value.name()}",)
    if kind is torch._library.custom_ops.CustomOpDef:
        return _definition, (value._qualname, value._schema, getattr(value, "_tags", None))
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        torch.jit.save(value, stream := io.BytesIO())
        return torch.jit.load, (io.BytesIO(stream.getvalue()),)
    if issubclass(kind, torch.fx.GraphModule):
        return _reduce_graph(value)
    if kind is torch.export.ExportedProgram:
        torch.export.save(value, stream := io.BytesIO())
        return torch.export.load, (io.BytesIO(stream.getvalue()),)
    if issubclass(kind, torch.nn.Module) and (settings := compile_settings(value)) is not None:
        return _compiled, (value._orig_mod, settings)
    if issubclass(kind, torch.nn.Module):
        # Its own __getstate__ would drop what Module.compile made, and refuses a parametrised module.
        is_plain = kind.__getstate__ is torch.nn.Module.__getstate__ or hasattr(value, "parametrizations")
        return (object.__new__, (kind,), vars(value), None, None, _fill) if is_plain else None
    if kind.__name__ == "JITFunction" and value.fn.__module__ == "__main__":
        return sys.modules["triton"].jit, (value.fn,)
    return None


def reduce_compiled(function: Any) -> Any:
    settings = compile_settings(function)
    return None if settings is None else (_compiled, (function._torchdynamo_orig_callable, settings))


def _compiled(inner: Any, settings: dict[str, Any]) -> Any:
    return torch.compile(inner, **compile_arguments(settings))


def _add_hooks(tensor: torch.Tensor, hooks: list[list[Any]]) -> None:
    for register, own in zip(
        (tensor.register_hook, tensor.register_post_accumulate_grad_hook), hooks, strict=True
    ):
        for hook in own:
            register(hook)


def _fill(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def _torch_attribute(name: str) -> Any:
    return attrgetter(name)(torch)


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _copied(data: bytes, device: torch.device) -> Any:
    on_the_cpu = torch.UntypedStorage.from_buffer(data, dtype=torch.uint8) if data else torch.UntypedStorage()
    return on_the_cpu.to(device=device)


def _mapped(path: Path, device: torch.device) -> Any:
    """A write to a mapped storage copies its page, and reaches neither the file nor another process."""
    storage = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
    if device.type == "cpu":
        return remember(storage, path)
    _wanted.add(path)
    if path not in _on_the_gpu or _checksum(_on_the_gpu[path][0]) != _on_the_gpu[path][1]:
        moved = remember(storage.to(device=device), path)
        _on_the_gpu[path] = moved, _checksum(moved)
    return _on_the_gpu[path][0]


def _checksum(storage: Any) -> list[int]:
    """Weighted sums along two axes also show values that only changed places."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(data) // 4096 * 4096
    grid = data[:whole].view(torch.int64).view(-1, 512)
    sums = torch.cat([grid.sum(0), grid.sum(1), data[whole:]])
    return [len(data), int((sums * torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum())]


@dataclass(frozen=True)
class _NodeNamed:
    name: str


def _reduce_graph(module: Any) -> Any:
    """torch's own pickle traces the code again, and so loses each node's module and line."""
    nodes = [
        (
            (node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), lambda x: _NodeNamed(x.name))),
            node.name,
            {key: node.meta[key] for key in KEPT_OF_A_NODE if key in node.meta}
            | ({"val": None} if "val" in node.meta else {}),
        )
        for node in module.graph.nodes
    ]
    attributes = {name: x for name, x in vars(module).items() if name not in OF_THE_TRACER}
    return _empty_graph, (), (nodes, module.graph._codegen, attributes), None, None, _fill_graph


def _empty_graph() -> Any:
    return torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())


def _fill_graph(module: Any, state: Any) -> None:
    nodes, codegen, attributes = state
    vars(module).update({"range_constraints": {}, **attributes})
    graph = torch.fx.Graph()
    made: dict[str, Any] = {}
    for (op, target, *given), name, meta in nodes:
        args, kwargs = torch.fx.node.map_aggregate(
            tuple(given), lambda x: made[x.name] if isinstance(x, _NodeNamed) else x
        )
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta.update(meta)
    graph.set_codegen(codegen)
    module.graph = graph


def custom_operations(is_users: Callable[[Any], bool]) -> list[Callable[[], None]]:
    """Functions that define the user's own operations again."""
    calls: list[Any] = [functools.partial(torch.ops.load_library, x) for x in torch.ops.loaded_libraries]
    for definition in list(torch._library.custom_ops.OPDEFS.values()):
        parts = {name: vars(definition).get(name) for name in OF_A_DEFINITION}
        if is_users(tuple(parts.values())):
            calls.append(functools.partial(_define, definition, parts, dict(definition._backend_fns)))
    return calls


def _definition(name: str, schema: str, tags: Any) -> Any:
    custom_ops = torch._library.custom_ops
    arguments = [*name.split("::"), schema, None, *([tags] if tags else [])]
    return custom_ops.OPDEFS.get(name) or custom_ops.CustomOpDef(*arguments)


def _define(definition: Any, parts: dict[str, Any], kernels: dict[str | None, Any]) -> None:
    definition = torch._library.custom_ops.OPDEFS[definition._qualname]  # an import may have made it anew
    vars(definition).update(parts)
    for device, kernel in kernels.items():
        definition.register_kernel(device, kernel)


def library_operations() -> set[str]:
    """Those made with torch.library.define or a Library. torch does not hand their kernels back."""
    return {name.partition(".")[0] for name in torch.library._defs} - set(torch._library.custom_ops.OPDEFS)
