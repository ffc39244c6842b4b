"""Models with real shapes and random weights, to test hardware without a download."""
