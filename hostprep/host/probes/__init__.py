"""Queries of the live machine that take more than reading a file."""
