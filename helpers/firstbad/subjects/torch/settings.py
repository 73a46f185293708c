"""The global settings that a repro carries: those that change numbers, if they are not the defaults."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch

PLAIN_SETTING = re.compile(r"\.config\.([\w.]+) = (True|False|None|[-\d.e]+|'\w*')$", re.MULTILINE)
# Below torch.backends, each with its default. A release may lack some.
FLAGS = {
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "cuda.matmul.allow_fp16_accumulation": False,
    "cudnn.allow_tf32": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "cudnn.enabled": True,
    "mkldnn.deterministic": False,
    "mkldnn.enabled": True,
}
# The same for those that are functions: the getter, the setter and the default.
SWITCHES = [
    ("cuda.flash_sdp_enabled", "cuda.enable_flash_sdp", True),
    ("cuda.mem_efficient_sdp_enabled", "cuda.enable_mem_efficient_sdp", True),
    ("cuda.math_sdp_enabled", "cuda.enable_math_sdp", True),
    ("cuda.cudnn_sdp_enabled", "cuda.enable_cudnn_sdp", True),
    ("cuda.fp16_bf16_reduction_math_sdp_allowed", "cuda.allow_fp16_bf16_reduction_math_sdp", False),
    ("mha.get_fastpath_enabled", "mha.set_fastpath_enabled", True),
]
# From torch 2.9, each kind of kernel has a precision of its own.
KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def changed_settings() -> list[str]:
    """Statements that set them as they are now. Paths and the user's code are left out."""
    return [*_numeric(), *_precisions(), *_compiler()]


class Settings:
    """Those of one moment, to put back for a while. A program often sets them around a single call."""

    def __init__(self) -> None:
        self.statements, self._configs = changed_settings(), {x: x.get_config_copy() for x in _configs()}
        self._switches = {(get, put): _read(get, default) for get, put, default in SWITCHES}

    @contextmanager
    def again(self) -> Iterator[bool]:
        """Yields whether all of them could be put back."""
        with ExitStack() as undo:
            for config, then in self._configs.items():
                now = config.get_config_copy()
                undo.enter_context(config.patch({name: x for name, x in then.items() if x != now[name]}))
            for (getter, setter), then in self._switches.items():
                if _read(getter, then) != then:
                    undo.callback(put := attrgetter(setter)(torch.backends), not then)
                    put(then)
            yield changed_settings() == self.statements


def _numeric() -> Iterator[str]:
    if torch.get_default_dtype() != torch.float32:
        yield f"torch.set_default_dtype({torch.get_default_dtype()})"
    if torch.get_default_device().type != "cpu":
        yield f'torch.set_default_device("{torch.get_default_device()}")'
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        yield f"torch.use_deterministic_algorithms(True, warn_only={warn_only})"
    if (torch.tensor(2e-38, dtype=torch.float32, device="cpu") / 4).item() == 0:  # it has no getter
        yield "torch.set_flush_denormal(True)"
    for name, default in FLAGS.items():
        if _read(name, default) != default:
            yield f"torch.backends.{name} = {not default}"
    for getter, setter, default in SWITCHES:
        if _read(getter, default) != default:
            yield f"torch.backends.{setter}({not default})"


def _precisions() -> Iterator[str]:
    """The older setting if it says everything, since every release has that one."""
    overall = "highest"
    with suppress(RuntimeError):  # torch will not answer once the newer settings disagree with it
        overall = torch.get_float32_matmul_precision()
    if overall != "highest":
        yield f'torch.set_float32_matmul_precision("{overall}")'
    for kernel in KERNELS:
        if overall != "highest" and kernel.endswith("matmul"):
            continue
        is_tf32 = kernel.startswith("cudnn") and _read("cudnn.allow_tf32", True)
        usual = ("tf32",) if is_tf32 else ("none", "ieee")
        if (precision := _read(f"{kernel}.fp32_precision", usual[0])) not in usual:
            yield f'torch.backends.{kernel}.fp32_precision = "{precision}"'


def _read(name: str, default: object) -> object:
    try:
        value = attrgetter(name)(torch.backends)
    except (AttributeError, RuntimeError):
        return default
    return value() if callable(value) else value


def _configs() -> list[Any]:
    configs = (sys.modules.get(f"torch.{name}.config") for name in ("_dynamo", "_functorch", "_inductor"))
    return list(filter(None, configs))


def _compiler() -> Iterator[str]:
    for config in _configs():
        own = [
            f"{config.__name__}.{name} = {value}"
            for name, value in PLAIN_SETTING.findall(config.codegen_config())
            # Some releases also list an option that a patch has put back.
            if value != repr(getattr(config._config.get(name), "default", NotImplemented))
            and not re.search("repro_|suppress_errors|cache", name)
        ]
        if own:
            yield from (f"import {config.__name__}", *own)
