"""Inspects the host and prepares it for the nvme source, with guards against data loss."""
