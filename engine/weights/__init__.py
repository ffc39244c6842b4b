"""Loads resident weights, and streams the others."""
