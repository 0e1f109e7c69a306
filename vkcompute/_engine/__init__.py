"""Runs operations on a device: at once, or recorded and then replayed."""
