"""Parse, build and run an ONNX model. One path for tensorrt 10, 11 and tensorrt_rtx."""

import copy
import os
import re
from typing import Any

import tensorrt as trt


class NotRun(Exception):
    """This machine cannot run the engine, which says nothing about the model."""


class Log(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.lines: list[str] = []
        self.errors: list[str] = []  # the builder has no other way to report them

    def log(self, severity: Any, message: str) -> None:
        self.lines.append(message)
        if int(severity) <= int(trt.ILogger.ERROR):
            self.errors.append(" ".join(message.split()))


LOG = Log()  # TensorRT keeps the first logger that a process gives it


class Engine:
    def __init__(self, model: str | bytes, weak: bool = False) -> None:
        LOG.errors.clear()
        try:
            self.builder = trt.Builder(LOG)
        except (TypeError, RuntimeError):
            raise NotRun(f"This TensorRT needs a GPU even to build. {LOG.errors[:1]}") from None
        trt.init_libnvinfer_plugins(LOG, "")
        self.network = self.builder.create_network(
            0 if weak else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        self.parser = trt.OnnxParser(self.network, LOG)
        if not (self.parser.parse(model) if isinstance(model, bytes) else self.parser.parse_from_file(model)):
            errors = [self.parser.get_error(at) for at in range(self.parser.num_errors)]
            reason = f"{errors[0].func()}: {' '.join(errors[0].desc().split())}" if errors else LOG.errors[:1]
            raise RuntimeError(f"The parser refuses the model, in {reason}")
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
        LOG.lines.clear()
        self.plan = self.builder.build_serialized_network(self.network, config)
        if self.plan is None:
            raise RuntimeError(f"The builder refuses the model: {' '.join(LOG.errors[:1])}")
        self.log = list(LOG.lines)
        return self

    def run(self, _: Any, feed: dict[str, Any]) -> list[Any]:
        LOG.errors.clear()
        runtime = trt.Runtime(LOG)
        if (engine := runtime.deserialize_cuda_engine(self.plan)) is None:
            reason = "".join(LOG.errors[:1])
            reason = (
                "There is no GPU, or no driver for it."
                if re.search("cudaError (35|100)|ScopedCudaStream", reason)
                else reason
            )
            raise NotRun(f"The engine was built, but it cannot be loaded here. {reason}")
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(trt.__name__ == "tensorrt_rtx"))
        from polygraphy.backend.trt import TrtRunner

        with TrtRunner(engine) as runner:
            results = runner.infer({name: feed[name] for name in runner.get_input_metadata()})
            return [copy.deepcopy(results[name]) for name in self.outputs]
