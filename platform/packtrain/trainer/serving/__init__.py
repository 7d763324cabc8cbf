"""Ranks that get their steps from the driver, and answer its other calls in between."""
