"""A pretrained model, with sensible inputs for whatever it takes: text, images, audio or a pair of them."""

import inspect
from pathlib import Path
from typing import Any

import torch

from firstbad.errors import SetupError

SENTENCES = [
    "The harbour was quiet when the first boat left, and by noon the wind had turned to the north.",
    "She counted the lanterns twice before dawn.",
]
SAMPLE_RATE = 16000


def load_pretrained(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    import transformers

    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        float32 = {
            "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype": torch.float32
        }
        model = kind.from_pretrained(name, **float32).eval()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise SetupError(f"{name} cannot be loaded: {reason}. Check the name and the network.") from error
    # No exporter takes a cache object as an output, and `--backend decode` is the test of caches.
    for each in {
        id(module.config): module.config for module in model.modules() if hasattr(module, "config")
    }.values():
        if getattr(each, "use_cache", False):
            each.use_cache = False
    return model, example_inputs(model, name)


def example_inputs(model: Any, name: str) -> dict[str, Any]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    main = main if main in accepted else next(iter(accepted))
    if main == "input_ids":
        inputs = _text(model, name, generator)
        # Two towers, as in CLIP. A model that splices images into its text runs on the text alone.
        if "pixel_values" in accepted and not any(
            hasattr(config, key) for key in ("image_token_id", "image_token_index")
        ):
            inputs["pixel_values"] = _image(config, generator)
    elif main == "pixel_values":
        inputs = {main: _image(config, generator)}
    elif main == "input_values":
        inputs = {main: _sound(generator)[None]}
    elif main == "input_features":
        inputs = _features(name, generator)
    else:
        raise SetupError(
            f"No example of {main!r} can be made. Pass --inputs, or write a file.py that builds them."
        )
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        decoder = getattr(config, "decoder", config)
        batch = len(next(iter(inputs.values())))
        ids = torch.randint(4, min(decoder.vocab_size, 2000), (batch, 6), generator=generator)
        ids[:, 0] = getattr(config, "decoder_start_token_id", None) or 0
        if "Classification" not in type(model).__name__:  # those shift their own input instead
            inputs["decoder_input_ids"] = ids
    return {key: value for key, value in inputs.items() if key in accepted}


def _text(model: Any, name: str, generator: torch.Generator) -> dict[str, Any]:
    import transformers

    vocabulary = model.config.get_text_config().vocab_size
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        pads = tokenizer.pad_token is not None and getattr(model.config, "pad_token_id", 0) is not None
        encoded = dict(tokenizer(SENTENCES if pads else SENTENCES[:1], padding=pads, return_tensors="pt"))
        if len(encoded["input_ids"].unique()) > 5 and encoded["input_ids"].max() < vocabulary:
            return encoded
    except Exception:
        pass  # a folder saved without its tokenizer
    ids = torch.randint(min(4, vocabulary - 1), vocabulary, (1, 12), generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _image(config: Any, generator: torch.Generator) -> torch.Tensor:
    """Smooth blotches with some grain, in the range of a normalised photograph."""
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", None) or 224
    shape = (size, size) if isinstance(size, int) else tuple(size)
    blotches = torch.randn(1, getattr(vision, "num_channels", 3), 7, 7, generator=generator)
    image = torch.nn.functional.interpolate(blotches, shape, mode="bicubic")
    return image + 0.1 * torch.randn(image.shape, generator=generator)


def _sound(generator: torch.Generator) -> torch.Tensor:
    """One second of a rising tone in noise."""
    time = torch.arange(SAMPLE_RATE) / SAMPLE_RATE
    return torch.sin(2 * torch.pi * (200 + 300 * time) * time) + 0.1 * torch.randn(
        SAMPLE_RATE, generator=generator
    )


def _features(name: str, generator: torch.Generator) -> dict[str, Any]:
    import transformers

    try:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        return dict(
            extractor(_sound(generator).numpy(), sampling_rate=extractor.sampling_rate, return_tensors="pt")
        )
    except Exception as error:
        config = transformers.AutoConfig.from_pretrained(name)
        if not hasattr(config, "num_mel_bins"):
            raise SetupError(f"{name} has no feature extractor that runs here. Pass --inputs.") from error
        return {
            "input_features": torch.randn(
                1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator
            )
        }
