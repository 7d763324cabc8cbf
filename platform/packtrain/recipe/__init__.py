"""The validated recipe and the layout arithmetic."""
