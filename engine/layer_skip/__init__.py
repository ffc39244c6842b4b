"""Chooses the sublayers to skip."""

from ntbench.engine.layer_skip.skip import choose_and_price, choose_skipped

__all__ = ["choose_and_price", "choose_skipped"]
