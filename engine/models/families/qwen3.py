"""Qwen3: each head's query and key go through an RMS norm."""

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, FeedForward, Layer, Take


def layer(config: ModelConfig, index: int, take: Take) -> Layer:
    return Layer(Attention(config, take, "halves", qk_norm=True), FeedForward(config, take))


FAMILY = Family("qwen3", layer, hf_types={"qwen3": {}}, hf_defaults={"qwen3": {"head_dim": 128}})
