"""Perplexity, KL divergence and top-1 agreement."""
