"""Model families, the layers that they share, and the forward pass."""

from ntbench.engine.models.loader import open_model
from ntbench.engine.models.model import Model, Sublayer

__all__ = ["Model", "Sublayer", "open_model"]
