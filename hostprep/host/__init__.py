"""The read-only view of the host."""
