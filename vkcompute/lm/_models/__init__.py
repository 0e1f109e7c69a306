"""The architectures, and the layers that they share."""
