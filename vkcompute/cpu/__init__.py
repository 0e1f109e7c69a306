"""The CPU backend, on NumPy arrays. It is internal."""
