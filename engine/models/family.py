"""What a model family must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from ntbench.engine.backends.base import RopeStyle
from ntbench.engine.models.config import ModelConfig, read_config
from ntbench.engine.models.layers import Layer, Take


class Family(ABC):
    architecture: str  # GGUF's `general.architecture`
    model_types: tuple[str, ...] = ()  # the values of `model_type` in config.json that `import` converts
    rope_style: RopeStyle = "halves"
    llama3_rope = False  # whether llama.cpp reads RoPE factors for it, so that `import` may write them

    read_config = staticmethod(read_config)

    def hf_config(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """The values of config.json, with what transformers assumes for this family."""
        return values

    @abstractmethod
    def layer(self, config: ModelConfig, index: int, take: Take) -> Layer:
        """A file must hold exactly the tensors that its layers take."""
