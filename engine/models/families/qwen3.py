"""Qwen3: each head's query and key go through an RMS norm."""

from collections.abc import Mapping
from typing import Any

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, FeedForward, Layer, Take


class Qwen3(Family):
    architecture = "qwen3"
    model_types = ("qwen3",)

    def hf_config(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**values, "head_dim": 128} if values.get("head_dim") is None else values

    def layer(self, config: ModelConfig, index: int, take: Take) -> Layer:
        return Layer(Attention(config, take, self.rope_style, qk_norm=True), FeedForward(config, take))
