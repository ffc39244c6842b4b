"""What `doctor` checks. Each check is a pure function of the host."""
