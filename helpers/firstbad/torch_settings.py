"""torch's global settings that change numbers, for a repro or a fresh process to carry."""

import copy
import pickle
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from firstbad.torch_compat import compiler_stance, config_default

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
COMPILERS = ("_dynamo.config", "_functorch.config", "_inductor.config", "fx.experimental._config")
# From torch 2.9, each kind of kernel has a precision of its own.
KERNELS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def changed_settings() -> tuple[list[str], list[str]]:
    """Imports, and statements that set them as they are now. Paths and the user's code are left out."""
    options = {
        key: value
        for key, value in _changed_options().items()
        if isinstance(value, int | float | None) or (isinstance(value, str) and re.fullmatch(r"\w*", value))
        if not re.search(r"repro_|suppress_errors|cache|compile_threads|(^|\.)_", key[1])
    }
    statements = [f"{config}.{name} = {value!r}" for (config, name), value in options.items()]
    return sorted({f"import {config}" for config, _ in options}), [*_numeric(), *_precisions(), *statements]


class Settings:
    """Those of one moment and thread, to put back for a while. A program often sets them around one call."""

    def __init__(self) -> None:
        self._options = _changed_options()
        self._numbers = [*_numeric(), *_precisions()]
        self._switches = {(get, put): _read(get, default) for get, put, default in SWITCHES}
        self.autocast, self._threads = autocast_now(), torch.get_num_threads()
        self._stance = compiler_stance()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._random = random_state()

    @contextmanager
    def again(self) -> Iterator[bool]:
        """Yields whether all of them could be put back."""
        now = Settings()
        try:
            self._put_back()
            with torch.autocast(*self.autocast) if self.autocast else nullcontext(), self._stance_again():
                yield self.numbers_hold()
        finally:
            now._put_back()

    @contextmanager
    def in_a_worker(self) -> Iterator[None]:
        """There, they need not be undone."""
        exec("\n".join(self._numbers), {"torch": torch})
        torch.set_num_threads(self._threads)
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        set_random_state(self._random)
        with self.again():
            yield

    def numbers_hold(self) -> bool:
        """For those that cannot be put back."""
        return [*_numeric(), *_precisions()] == self._numbers

    def _stance_again(self) -> Any:
        return nullcontext() if self._stance == compiler_stance() else torch.compiler.set_stance(self._stance)

    def _put_back(self) -> None:
        for config, name in _changed_options().keys() - self._options.keys():
            setattr(sys.modules[config], name, copy.deepcopy(config_default(sys.modules[config], name)))
        for (config, name), value in self._options.items():
            setattr(import_module(config), name, value)
        for (getter, setter), then in self._switches.items():
            if _read(getter, then) != then:
                attrgetter(setter)(torch.backends)(then)


def autocast_now() -> tuple[str, torch.dtype] | None:
    device = next((each for each in ("cuda", "cpu") if torch.is_autocast_enabled(each)), None)
    return (device, torch.get_autocast_dtype(device)) if device else None


def random_state() -> tuple[Any, ...]:
    """Of Python, NumPy, torch and the GPU, in a form that can be compared."""
    gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist(), gpu


def set_random_state(state: tuple[Any, ...]) -> None:
    random.setstate(state[0])
    np.random.set_state(pickle.loads(state[1]))
    torch.set_rng_state(torch.tensor(state[2], dtype=torch.uint8, device="cpu"))
    if state[3]:
        torch.cuda.init()
        torch.cuda.set_rng_state(torch.tensor(state[3], dtype=torch.uint8, device="cpu"))


@contextmanager
def own_random_state() -> Iterator[None]:
    before = random_state()
    try:
        yield
    finally:
        set_random_state(before)


def _changed_options() -> dict[tuple[str, str], Any]:
    """Those of torch's compilers, by their module and name."""
    return {
        (config.__name__, name): value
        for config in _configs()
        for name, value in config.get_config_copy().items()
        if value != config_default(config, name)
    }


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
    configs = (sys.modules.get(f"torch.{name}") for name in COMPILERS)
    return list(filter(None, configs))
