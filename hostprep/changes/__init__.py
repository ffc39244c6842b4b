"""What `bind`, `stage` and `setup` share in order to change the host."""
