"""Models with real shapes and random weights, to test hardware without a download."""

from ntbench.engine.synth.recipes import SHAPES, full_layers, synthesize, synthetic_bytes, write_synthetic

__all__ = ["SHAPES", "full_layers", "synthesize", "synthetic_bytes", "write_synthetic"]
