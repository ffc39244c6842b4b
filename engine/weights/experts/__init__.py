"""Supplies a mixture's experts. The router picks them during the pass, so VRAM and RAM are their caches."""
