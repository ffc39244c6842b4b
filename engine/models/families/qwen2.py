"""Qwen2 and Qwen2.5: the queries, keys and values have a bias."""

from collections.abc import Mapping
from typing import Any

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, FeedForward, Layer, Take


class Qwen2(Family):
    architecture = "qwen2"
    model_types = ("qwen2",)

    def hf_config(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**values, "attention_bias": False}  # transformers ignores this key for Qwen2

    def layer(self, config: ModelConfig, index: int, take: Take) -> Layer:
        return Layer(Attention(config, take, self.rope_style, qkv_bias=True), FeedForward(config, take))
