"""The multi-tensor update: one rule applied to any number of tensors in one pass."""
