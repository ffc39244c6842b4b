"""Sensor readings during a run."""
