"""Granite 3 with experts: Mixtral's layers, and four scalars."""

from collections.abc import Collection
from dataclasses import replace

from ntbench.engine.gguf.fields import Fields
from ntbench.engine.models.config import ModelConfig, read_config
from ntbench.engine.models.family import Family
from ntbench.engine.models.layers import Attention, Layer, MixtureOfExperts, Take


def layer(config: ModelConfig, index: int, take: Take) -> Layer:
    return Layer(Attention(config, take, "interleaved"), MixtureOfExperts(config, take))


def _read_config(own: Fields, tensor_names: Collection[str], vocabulary: int) -> ModelConfig:
    return replace(
        read_config(own, tensor_names, vocabulary),
        embedding_scale=own.positive("embedding_scale", 1.0),
        attention_scale=own.positive("attention.scale") if own.has("attention.scale") else None,
        residual_scale=own.positive("residual_scale", 1.0),
        logit_divisor=own.positive("logit_scale", 1.0),
    )


FAMILY = Family("granitemoe", layer, _read_config, permutes_qk=True)
