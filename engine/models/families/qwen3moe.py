"""Qwen3 with a mixture of experts in every layer, such as Qwen3-30B-A3B."""

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, Layer, MixtureOfExperts, Take


def layer(config: ModelConfig, index: int, take: Take) -> Layer:
    return Layer(Attention(config, take, "halves", qk_norm=True), MixtureOfExperts(config, take))


FAMILY = Family("qwen3moe", layer)
