"""What `ntbench doctor` checks and reports."""
