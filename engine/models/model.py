"""What a checked model looks like to the rest of the engine: sizes, and where each tensor lies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ntbench.engine.gguf.tensor import Tensor


@dataclass(frozen=True)
class Dimensions:
    name: str  # of the architecture, such as "llama"
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class Architecture(Dimensions):
    norm_epsilon: float
    # "interleaved" rotates the pairs (2i, 2i + 1) of a head, "halves" the pairs (i, i + head_size / 2).
    rope_style: Literal["interleaved", "halves"]
    # Radians per position for each of a head's pairs, with all of the file's scaling applied.
    rope_frequencies: tuple[float, ...]


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    ffn_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor
    qkv_biases: tuple[Tensor, Tensor, Tensor] | None = None
    output_bias: Tensor | None = None
    qk_norms: tuple[Tensor, Tensor] | None = None

    @property
    def vectors(self) -> tuple[Tensor, ...]:
        optional = (*(self.qkv_biases or ()), *(self.qk_norms or ()), self.output_bias)
        return (self.attention_norm, self.ffn_norm, *filter(None, optional))


class Sublayer(NamedTuple):
    """Half a layer: the unit that is run or skipped. Sublayers sort in the order of the pass."""

    layer: int
    kind: Literal["attention", "ffn"]


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    paths: tuple[Path, ...]  # the shards, in order
    fingerprint: str  # hex; of the content, so that it survives a copy or a rename
    quantization: str  # such as "Q4_K_M"
    synthetic: bool
    architecture: Architecture
    embedding: Tensor
    layers: tuple[Layer, ...]
    output_norm: Tensor
    output: Tensor  # the embedding itself where the two are tied
    metadata: Mapping[str, Any] = field(repr=False)

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return tuple(
            sublayer
            for index in range(len(self.layers))
            for sublayer in (Sublayer(index, "attention"), Sublayer(index, "ffn"))
        )

    def matrices(self, sublayer: Sublayer) -> tuple[Tensor, ...]:
        layer = self.layers[sublayer.layer]
        if sublayer.kind == "attention":
            return (layer.query, layer.key, layer.value, layer.output)
        return (layer.gate, layer.up, layer.down)

    def sublayer_bytes(self, sublayer: Sublayer) -> int:
        return sum(tensor.size_bytes for tensor in self.matrices(sublayer))

    def reading_order(self, sublayers: Iterable[Sublayer]) -> tuple[Tensor, ...]:
        """The matrices that a pass over `sublayers` multiplies by, ending with the output head."""
        return (*(tensor for sublayer in sublayers for tensor in self.matrices(sublayer)), self.output)
