"""The kernel's arguments, and the boot loaders that hold them."""
