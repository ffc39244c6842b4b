"""Chooses the sublayers to skip."""
