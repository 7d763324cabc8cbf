"""What a family puts its blocks together from. A part states its tensors, and `layers/` builds a module for it."""
