"""Arithmetic in NumPy that the CPU backend shares with the layers built on either backend."""
