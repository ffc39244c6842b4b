"""Turns a profile and its models into the cells to run."""
