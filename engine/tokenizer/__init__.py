"""Text to tokens and back."""

from ntbench.engine.tokenizer.tokenizer import Tokenizer, vocabulary_difference

__all__ = ["Tokenizer", "vocabulary_difference"]
