"""One file for each model family. registry.py lists them."""
