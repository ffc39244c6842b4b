"""Writes models to a raw drive, and finds them there."""
