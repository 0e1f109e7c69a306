"""What a step does to tensors, whoever asks for it: an optimizer, a direct call or Thinc."""
