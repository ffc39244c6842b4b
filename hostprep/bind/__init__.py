"""Hands a drive to vfio-pci, and back."""
