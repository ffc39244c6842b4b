"""Converts a Hugging Face model in safetensors to GGUF, without PyTorch."""
