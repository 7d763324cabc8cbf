"""Scoring tasks and answering prompts: during training, and for `packtrain eval`."""
