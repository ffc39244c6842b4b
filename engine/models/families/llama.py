"""Llama 2 and 3. Mistral and SmolLM2 files use this architecture too."""

from collections.abc import Mapping
from typing import Any

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, FeedForward, Layer, Take


class Llama(Family):
    architecture = "llama"
    model_types = ("llama", "mistral")
    rope_style = "interleaved"
    llama3_rope = True

    def hf_config(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**values, "use_sliding_window": True} if values["model_type"] == "mistral" else values

    def layer(self, config: ModelConfig, index: int, take: Take) -> Layer:
        return Layer(Attention(config, take, self.rope_style), FeedForward(config, take))
