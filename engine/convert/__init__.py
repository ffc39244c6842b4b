"""Converts a Hugging Face model in safetensors to GGUF, without PyTorch."""

from ntbench.engine.convert.importer import import_model

__all__ = ["import_model"]
