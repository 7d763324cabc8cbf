"""What a family puts its blocks together from. Each part states its tensors and its memory, and builds its layer."""
