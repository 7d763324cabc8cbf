"""Saved state: slices of whole tensors, in memory or in storage, free of any layout."""
