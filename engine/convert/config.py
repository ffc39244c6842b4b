"""Reads a model's shape from its config.json."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.gguf.fields import Fields, shown, unsupported
from ntbench.engine.models.config import MAX_HEAD_SIZE, MAX_LAYERS, Shape, check_heads
from ntbench.engine.tokenizer.vocabulary import MAX_TOKENS

CONFIG_FILE = "config.json"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}


def read_config(config: Fields) -> tuple[Shape, NDArray[np.float32] | None]:
    """The shape, and the RoPE factors if it has any. A missing key has the default of transformers."""
    family = _family(config)
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    shape = Shape(
        name=_ARCHITECTURES[family],
        layers=config.integer("num_hidden_layers", most=MAX_LAYERS),
        hidden=hidden,
        feed_forward=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=config.integer("num_key_value_heads", heads),
        head_size=config.integer(
            "head_dim", 128 if family == "qwen3" else hidden // heads, most=MAX_HEAD_SIZE
        ),
        vocabulary=config.integer("vocab_size", least=2, most=MAX_TOKENS),
        context=_context(config, family),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
        qkv_biases=family == "qwen2" or config.flag("attention_bias", False),
        output_bias=family != "qwen2" and config.flag("attention_bias", False),
    )
    check_heads(config, shape)
    return _with_rope(shape, config)


def _family(config: Fields) -> str:
    family = config.text("model_type")
    if family not in _ARCHITECTURES:
        fix = f"The supported ones are {', '.join(_ARCHITECTURES)}."
        raise unsupported(config.path, f"the architecture {shown(family)}", fix)
    if config.has("quantization_config"):
        raise unsupported(
            config.path, "weights that are already quantized", "Import the unquantized release."
        )
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise unsupported(config.path, f"the activation {shown(activation)}")
    return family


def _context(config: Fields, family: str) -> int:
    """Up to the length of a sliding window, full attention is the same thing."""
    context = config.integer("max_position_embeddings")
    slides = family == "mistral" or config.flag("use_sliding_window", False)
    return min(context, config.integer("sliding_window", context)) if slides else context


def _with_rope(shape: Shape, config: Fields) -> tuple[Shape, NDArray[np.float32] | None]:
    # transformers 5 keeps in rope_parameters what 4 kept in rope_scaling and at the top.
    rope = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    shape = replace(shape, rope_base=rope.positive("rope_theta", config.positive("rope_theta", 10000.0)))
    if rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0)) != 1:
        raise unsupported(config.path, "RoPE on only a part of each head")
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind == "default":
        return shape, None
    if kind == "linear":
        return replace(shape, rope_stretch=rope.positive("factor")), None
    if kind != "llama3" or shape.name != "llama":
        fix = "To run it within its original context, take the scaling out of a copy of that file."
        raise unsupported(config.path, f"{shown(kind)} RoPE scaling", fix)
    low, high = rope.positive("low_freq_factor", 1.0), rope.positive("high_freq_factor", 4.0)
    if high <= low:
        raise rope.wrong("high_freq_factor", "above low_freq_factor")
    original_context = rope.integer("original_max_position_embeddings", 8192)
    factors = shape.llama3_rope_factors(rope.positive("factor"), original_context, low, high)
    return replace(shape, has_rope_factors=True), factors
