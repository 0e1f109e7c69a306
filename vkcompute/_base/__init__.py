"""What every layer uses: errors, checks, files, interrupts, element types and tensors."""
