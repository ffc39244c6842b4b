"""Speculative decoding with token trees."""
