"""Perplexity, KL divergence and top-1 agreement."""

from ntbench.engine.evaluation.quality import (
    SAMPLE_PROMPT,
    WINDOW,
    Quality,
    measure_quality,
    record_reference,
)
from ntbench.engine.evaluation.texts import builtin_text

__all__ = ["SAMPLE_PROMPT", "WINDOW", "Quality", "builtin_text", "measure_quality", "record_reference"]
