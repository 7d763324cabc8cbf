"""Measuring the memory that a model's blocks need, by running the real layers on tensors without values."""
