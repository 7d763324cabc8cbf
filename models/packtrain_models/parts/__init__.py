"""The parts that a family describes its blocks with. A part lists its tensors, and `layers/` builds its module."""
