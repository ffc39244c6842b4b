"""The NVMe drives, and the guards that protect them."""
