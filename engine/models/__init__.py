"""Model families, the layers that they share, and the forward pass."""

from ntbench.engine.models.config import ModelConfig
from ntbench.engine.models.loader import open_model
from ntbench.engine.models.model import Model
from ntbench.engine.models.ops import Sublayer

__all__ = ["Model", "ModelConfig", "Sublayer", "open_model"]
