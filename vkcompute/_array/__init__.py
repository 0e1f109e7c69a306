"""Arrays, their operations and derivatives, `Compute`, users' kernels, and captures."""

from . import methods as methods  # Importing it gives arrays their operators.
