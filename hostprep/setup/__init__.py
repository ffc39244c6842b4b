"""Prepares the host for VFIO, and undoes that."""
