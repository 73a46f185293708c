"""The models that are timed, each with one planted fault. Every tool gets the same."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Subject:
    source: str  # on the Hugging Face hub; empty for a Llama with random weights
    place: str  # the fault follows this module
    tokens: int = 32
    llama: tuple[int, int, int] = (0, 0, 0)  # layers, width, vocabulary


def llama(layers: int, tokens: int, width: int = 256, vocabulary: int = 4096) -> Subject:
    return Subject("", f"model.layers.{layers // 2}.mlp", tokens, (layers, width, vocabulary))


SUBJECTS = {
    "resnet-50": Subject("microsoft/resnet-50", "resnet.encoder.stages.0.layers.1.layer.0"),  # early
    "distilgpt2": Subject("distilbert/distilgpt2", "transformer.h.3.mlp"),  # in the middle
    "MiniLM": Subject("sentence-transformers/all-MiniLM-L6-v2", "encoder.layer.5.intermediate"),  # late
    "resnet-18": Subject("microsoft/resnet-18", "resnet.encoder.stages.0.layers.1.layer.0"),
    "llama": llama(2, 64),
    "llama-deep": llama(20, 64),
    "llama-long": llama(2, 640),
    "llama-1B": llama(16, 512, width=2048, vocabulary=32000),
}
PRETRAINED = ["resnet-50", "distilgpt2", "MiniLM"]


def healthy(name: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers

    torch.manual_seed(0)
    subject = SUBJECTS[name]
    if subject.source:
        kind = transformers.AutoConfig.from_pretrained(subject.source).architectures[0]
        model = getattr(transformers, kind).from_pretrained(subject.source)
    else:
        layers, width, vocabulary = subject.llama
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": vocabulary}
        heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
        config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **heads)
        model = transformers.LlamaForCausalLM(config)
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        return model.eval(), {"pixel_values": torch.randn(1, 3, 224, 224)}
    return model.eval(), {"input_ids": torch.randint(1000, 4000, (1, subject.tokens))}


def faulty(name: str, backend: str) -> tuple[Any, dict[str, Any]]:
    import torch
    import torch._inductor.config

    class Damped(torch.autograd.Function):
        """Only its backward has the log1p that Inductor gets wrong."""

        @staticmethod
        def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
            return gradient / (1 + context.saved_tensors[0].abs().log1p())

    class Fault(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            if backend == "training":
                return Damped.apply(x)
            if backend == "inductor":
                return x + x.abs().log1p() / 4
            # pytorch#105349: the exporter drops the divisor.
            return x + torch.nn.functional.avg_pool2d(x, 3, stride=1, padding=1, divisor_override=4)

    if backend != "onnxruntime":
        torch._inductor.config.cpp.inject_log1p_bug_TESTING_ONLY = (
            "accuracy"  # what torch tests its minifier on
        )
    model, inputs = healthy(name)
    place = SUBJECTS[name].place
    model.set_submodule(place, torch.nn.Sequential(model.get_submodule(place), Fault()))
    return model.train(backend == "training"), inputs


def write_batches(folder: Path, count: int = 12) -> None:
    """Seeded, and smooth where they are pictures."""
    import numpy as np
    import torch
    from polygraphy.json import save_json

    torch.manual_seed(1)
    ((key, like),) = np.load(folder / "inputs.npz").items()
    if key == "pixel_values":
        batches = torch.nn.functional.interpolate(torch.randn(count, 3, 14, 14), 224, mode="bicubic")[:, None]
    else:
        batches = torch.randint(1000, 4000, (count, *like.shape))
    np.savez(folder / "batches.npz", **{key: batches.numpy()})
    save_json([{key: each} for each in batches.numpy()], str(folder / "batches.json"))


def write_onnx(name: str, folder: Path) -> None:
    """The inputs, and two files in which a node named `planted` multiplies by 1 and by 1.01.

    They have the same names throughout, which Polygraphy needs.
    """
    import numpy as np
    import onnx
    import torch
    from polygraphy.json import save_json

    model, inputs = healthy(name)
    torch.onnx.export(model, (), folder / "reference.onnx", kwargs=inputs, dynamo=True, verbose=False)
    feed = {key: value.numpy() for key, value in inputs.items()}
    np.savez(folder / "inputs.npz", **feed)
    save_json([feed], str(folder / "inputs.json"))

    proto = onnx.load(folder / "reference.onnx", load_external_data=False)
    at, node = next(
        (at, node)
        for at, node in enumerate(proto.graph.node)
        if node.op_type in ("Gemm", "MatMul", "Conv")
        and f"'{SUBJECTS[name].place}'" in str(node).replace("\\", "")
    )
    planted = onnx.helper.make_node("Mul", ["unscaled", "gain"], [node.output[0]], name="planted")
    planted.metadata_props.extend(node.metadata_props)
    node.output[0] = "unscaled"
    proto.graph.node.insert(at + 1, planted)
    gain = proto.graph.initializer.add()
    for file, value in (("reference.onnx", 1.0), ("faulty.onnx", 1.01)):
        gain.CopyFrom(onnx.numpy_helper.from_array(np.array(value, np.float32), "gain"))
        onnx.save(proto, folder / file)
    (folder / "planted.txt").write_text(planted.output[0], encoding="utf-8")
    write_batches(folder)
