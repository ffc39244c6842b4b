"""The architectures that ntbench runs: their settings in GGUF, and the tensors that follow from them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntbench.engine.gguf.fields import Fields, damaged, shown, unsupported
from ntbench.engine.models.model import Architecture, Dimensions

ARCHITECTURES = ("llama", "qwen2", "qwen3")
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 1024

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
OUTPUT_NORM = "output_norm.weight"
ROPE_FACTORS = "rope_freqs.weight"


@dataclasses.dataclass(frozen=True)
class Shape(Dimensions):
    """A model as its file describes it. The loader checks against this, and the writers follow it."""

    norm_epsilon: float = 1e-5
    rope_base: float = 10000.0
    rope_stretch: float = 1.0  # linear scaling: positions are divided by it
    has_rope_factors: bool = False
    tied: bool = False
    qkv_biases: bool = False
    output_bias: bool = False

    def tensors(self) -> dict[str, tuple[int, int]]:
        """Each tensor's rows and columns, in the order in which a pass reads them."""
        tensors = {ROPE_FACTORS: (1, self.head_size // 2)} if self.has_rope_factors else {}
        # Tied, the embedding is the output head, and is read last.
        if not self.tied:
            tensors[EMBEDDING] = (self.vocabulary, self.hidden)
        layer = self._layer_tensors()
        for index in range(self.layers):
            tensors |= {f"blk.{index}.{name}": size for name, size in layer.items()}
        tensors[OUTPUT_NORM] = (1, self.hidden)
        tensors[self.head] = (self.vocabulary, self.hidden)
        return tensors

    @property
    def head(self) -> str:
        return EMBEDDING if self.tied else OUTPUT

    @property
    def interleaved_rope(self) -> bool:
        return self.name == "llama"

    def _layer_tensors(self) -> dict[str, tuple[int, int]]:
        query, kv = self.query_width, self.kv_width
        vectors = {"attn_norm.weight": self.hidden, "ffn_norm.weight": self.hidden}
        if self.qkv_biases:
            vectors |= {"attn_q.bias": query, "attn_k.bias": kv, "attn_v.bias": kv}
        if self.output_bias:
            vectors["attn_output.bias"] = self.hidden
        if self.name == "qwen3":
            vectors |= {"attn_q_norm.weight": self.head_size, "attn_k_norm.weight": self.head_size}
        return {name: (1, size) for name, size in vectors.items()} | {
            "attn_q.weight": (query, self.hidden),
            "attn_k.weight": (kv, self.hidden),
            "attn_v.weight": (kv, self.hidden),
            "attn_output.weight": (self.hidden, query),
            "ffn_gate.weight": (self.feed_forward, self.hidden),
            "ffn_up.weight": (self.feed_forward, self.hidden),
            "ffn_down.weight": (self.hidden, self.feed_forward),
        }

    def metadata(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.hidden,
            "feed_forward_length": self.feed_forward,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": float(self.rope_base),
        }
        if self.rope_stretch != 1:
            settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(self.rope_stretch)}
        named = {f"{self.name}.{key}": value for key, value in settings.items()}
        return {"general.architecture": self.name, **named}

    def unscaled_frequencies(self) -> NDArray[np.float64]:
        return self.rope_base ** (-np.arange(0, self.head_size, 2, dtype=np.float64) / self.head_size)

    def llama3_rope_factors(
        self, factor: float, original_context: int, low_turns: float = 1.0, high_turns: float = 4.0
    ) -> NDArray[np.float32]:
        """Divisors that slow the pairs with few turns in the original context, and spare those with many."""
        turns = original_context * self.unscaled_frequencies() / math.tau
        spared = np.clip((turns - low_turns) / (high_turns - low_turns), 0, 1)
        return np.asarray(1 / (spared + (1 - spared) / factor), np.float32)

    def for_engine(self, rope_factors: NDArray[np.float32] | float) -> Architecture:
        return Architecture(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Dimensions)},
            norm_epsilon=self.norm_epsilon,
            rope_style="interleaved" if self.interleaved_rope else "halves",
            rope_frequencies=tuple((self.unscaled_frequencies() / rope_factors / self.rope_stretch).tolist()),
        )


def architecture_fields(fields: Fields) -> Fields:
    """The settings under the architecture's own prefix, if it is one that we can run."""
    name = fields.text("general.architecture")
    if name not in ARCHITECTURES:
        fix = "The supported ones are llama (with Mistral and SmolLM2), qwen2 and qwen3."
        raise unsupported(fields.path, f"the architecture {shown(name)}", fix)
    if fields.text("general.type", "model") == "adapter":
        raise unsupported(fields.path, "the format of a LoRA adapter", "Merge it into its base model first.")
    own = Fields(fields.path, fields.values, f"{name}.")
    if own.integer("expert_count", 0, least=0):
        raise unsupported(fields.path, "a mixture of experts", "Choose a dense model.")
    if not own.flag("attention.causal", True):
        raise unsupported(fields.path, "attention that is not causal", "Choose a model that generates text.")
    return own


def read_shape(own: Fields, tensor_names: Collection[str], vocabulary: int) -> Shape:
    architecture = own.prefix.rstrip(".")
    hidden, heads = own.integer("embedding_length"), own.integer("attention.head_count")
    context = own.integer("context_length")
    # Up to the length of a sliding window, full attention is the same thing.
    window = own.integer("attention.sliding_window", 0, least=0)
    shape = Shape(
        name=architecture,
        layers=own.integer("block_count", most=MAX_LAYERS),
        hidden=hidden,
        feed_forward=own.integer("feed_forward_length"),
        heads=heads,
        kv_heads=own.integer("attention.head_count_kv", heads),
        head_size=own.integer("attention.key_length", hidden // heads, most=MAX_HEAD_SIZE),
        vocabulary=vocabulary,
        context=min(context, window or context),
        norm_epsilon=own.positive("attention.layer_norm_rms_epsilon"),
        rope_base=own.positive("rope.freq_base", 10000.0),
        rope_stretch=_rope_stretch(own),
        has_rope_factors=ROPE_FACTORS in tensor_names,
        tied=OUTPUT not in tensor_names,
        qkv_biases=architecture == "qwen2" or "blk.0.attn_q.bias" in tensor_names,
        output_bias="blk.0.attn_output.bias" in tensor_names,
    )
    check_heads(own, shape)
    for key in ("attention.value_length", "rope.dimension_count"):
        if (size := own.integer(key, shape.head_size)) != shape.head_size:
            raise unsupported(own.path, f"{own.prefix}{key} = {size} with heads of size {shape.head_size}")
    return shape


def check_heads(fields: Fields, shape: Shape) -> None:
    if shape.heads % shape.kv_heads:
        raise damaged(fields.path, f"its {shape.heads} heads cannot share {shape.kv_heads} key-value heads")
    if shape.head_size % 2:
        raise damaged(fields.path, f"its head size, {shape.head_size}, is odd")


def _rope_stretch(own: Fields) -> float:
    kind = own.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear"):
        fix = "Choose the version of this model that has its original context length."
        raise unsupported(own.path, f"{shown(kind)} RoPE scaling", fix)
    if own.positive("rope.scaling.attn_factor", 1.0) != 1:
        raise unsupported(own.path, f"{own.prefix}rope.scaling.attn_factor")
    key = "rope.scaling.factor" if own.has("rope.scaling.factor") else "rope.scale_linear"
    value = own.get(key, 0)
    unset = isinstance(value, int | float) and value == 0  # as llama.cpp reads a zero
    return 1.0 if kind == "none" or unset else own.positive(key)
