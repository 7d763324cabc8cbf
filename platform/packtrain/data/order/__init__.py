"""Packing documents into samples, and the order in which a run draws them."""
