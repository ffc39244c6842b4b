"""Llama 2 and 3. Mistral, Mixtral and SmolLM2 files use this architecture too."""

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, FeedForward, Layer, MixtureOfExperts, Take


def layer(config: ModelConfig, index: int, take: Take) -> Layer:
    ffn = MixtureOfExperts if config.experts else FeedForward
    return Layer(Attention(config, take, "interleaved"), ffn(config, take))


_HF_TYPES = {"llama": {}, "mistral": {"use_sliding_window": True}}
FAMILY = Family("llama", layer, hf_types=_HF_TYPES, permutes_qk=True, llama3_rope=True)
