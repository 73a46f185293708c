"""Parse, build and run an ONNX model. One path for tensorrt 10, 11 and tensorrt_rtx."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

PACKAGES = ("tensorrt", "tensorrt_rtx")
NO_GPU = r"cudaError (35|100)|ScopedCudaStream"
OTHER_GPU = r"GPU SM .*not supported|[Uu]nsupported SM|compute capability"


class NotRun(Exception):
    """This machine cannot run the engine, which says nothing about the model."""

    build_ending = "not run"

    def __init__(self, message: str, was_built: bool = False) -> None:
        super().__init__(message)
        self.was_built = was_built


class Refused(RuntimeError):
    """No engine could be built."""

    build_ending = "not built"


def installed_package() -> str:
    return next(filter(importlib.util.find_spec, PACKAGES), PACKAGES[-1])


@functools.cache  # TensorRT keeps the first logger that a process gives it
def logger_of(trt: Any) -> Any:
    class Log(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.lines: list[str] = []
            self.errors: list[str] = []  # the builder has no other way to report them

        def log(self, severity: Any, message: str) -> None:
            self.lines.append(message)
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(" ".join(message.split()))

    return Log()


def load_runner(package: str) -> Any:
    """Polygraphy's runner. It reads LD_LIBRARY_PATH, and does not know where pip puts the CUDA 13 runtime."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(package == "tensorrt_rtx"))
    from polygraphy import cuda
    from polygraphy.backend.trt import TrtRunner

    before = os.environ.get("LD_LIBRARY_PATH", "")
    from_pip = [
        str(file.parent) for site in sys.path for file in Path(site).glob("nvidia/*/lib/libcudart.so*")
    ]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join([before, *from_pip])
    try:
        cuda.wrapper()
    except OSError:
        raise NotRun(
            "The engine was built, but there is no CUDA runtime. Install nvidia-cuda-runtime.", was_built=True
        ) from None
    finally:
        os.environ["LD_LIBRARY_PATH"] = before
    return TrtRunner


class Engine:
    def __init__(self, model: str | bytes, weak: bool = False, package: str = "") -> None:
        self.trt = trt = importlib.import_module(package or installed_package())
        self.logger = logger = logger_of(trt)
        logger.errors.clear()
        try:
            self.builder = trt.Builder(logger)
        except (TypeError, RuntimeError):
            raise NotRun(f"This TensorRT needs a GPU even to build. {logger.errors[:1]}") from None
        trt.init_libnvinfer_plugins(logger, "")
        self.network = self.builder.create_network(
            0 if weak else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        self.parser = trt.OnnxParser(self.network, logger)
        if not (self.parser.parse(model) if isinstance(model, bytes) else self.parser.parse_from_file(model)):
            errors = [self.parser.get_error(at) for at in range(self.parser.num_errors)]
            reason = (
                f"{errors[0].func()}: {' '.join(errors[0].desc().split())}" if errors else logger.errors[:1]
            )
            raise Refused(f"The parser refuses the model, in {reason}")
        self.inputs = [self.network.get_input(at) for at in range(self.network.num_inputs)]
        self.outputs = [self.network.get_output(at).name for at in range(self.network.num_outputs)]

    def build(
        self,
        feeds: list[Any],
        level: int = 3,
        fp16: bool = False,
        tf32: bool = True,
        marked: Any = (),
        precise: Any = (),
    ) -> "Engine":
        """The profile spans `feeds`. `marked` tensors become outputs, and `precise` ones stay float32."""
        trt, logger = self.trt, self.logger
        config, profile = self.builder.create_builder_config(), self.builder.create_optimization_profile()
        config.builder_optimization_level = level
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if not tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if fp16:
            config.set_flag(trt.BuilderFlag.FP16)
        for tensor in self.inputs:
            given = [feed[tensor.name] for feed in feeds]
            sizes = [x.reshape(-1).tolist() if tensor.is_shape_tensor else list(x.shape) for x in given]
            least, most = ([pick(each) for each in zip(*sizes, strict=True)] for pick in (min, max))
            (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                tensor.name, least, sizes[0], most
            )
        if any(tensor.is_shape_tensor or -1 in tuple(tensor.shape) for tensor in self.inputs):
            config.add_optimization_profile(profile)
        for layer in map(self.network.get_layer, range(self.network.num_layers)):
            for tensor in filter(None, map(layer.get_output, range(layer.num_outputs))):
                if tensor.name in marked and not tensor.is_network_output:
                    self.network.mark_output(tensor)
                if fp16 and tensor.name in precise and tensor.dtype == trt.float32:
                    layer.precision = trt.float32
                    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        logger.lines.clear()
        self.plan = self.builder.build_serialized_network(self.network, config)
        if self.plan is None:
            if unsupported := [line for line in logger.errors if re.search(OTHER_GPU, line)]:
                raise NotRun(f"This release of TensorRT does not support this GPU. {unsupported[0]}")
            raise Refused(f"The builder refuses the model: {' '.join(logger.errors[:1])}")
        self.log = list(logger.lines)
        return self

    def run(self, _: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        self.logger.errors.clear()
        runtime = self.trt.Runtime(self.logger)
        if (engine := runtime.deserialize_cuda_engine(self.plan)) is None:
            reason = "".join(self.logger.errors[:1])
            reason = "There is no GPU, or no driver for it." if re.search(NO_GPU, reason) else reason
            raise NotRun(f"The engine was built, but it cannot be loaded here. {reason}", was_built=True)
        with load_runner(self.trt.__name__)(engine) as runner:
            try:
                return self.infer(runner, feed)
            except Exception as error:  # Polygraphy only points at the log
                raise RuntimeError(f"The engine fails: {''.join(self.logger.errors[:1]) or error}") from None

    def infer(self, runner: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Values travel as bytes, since Polygraphy has no NumPy form of bfloat16."""
        from polygraphy.common import FormattedArray

        def dtype_of(name: str) -> Any:
            dtype = runner.engine.get_tensor_dtype(name)
            return ml_dtypes.bfloat16 if dtype == self.trt.bfloat16 else self.trt.nptype(dtype)

        arrays = {each.name: np.require(feed[each.name], dtype_of(each.name), "C") for each in self.inputs}
        given = {name: FormattedArray(x.reshape(-1).view(np.uint8), x.shape) for name, x in arrays.items()}
        results = runner.infer(given, check_inputs=False, return_raw_buffers=True)
        return [
            results[name].array.view(dtype_of(name)).reshape(results[name].shape).copy()
            for name in self.outputs
        ]
