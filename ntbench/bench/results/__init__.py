"""Turns samples into result cells, and saves them."""
