"""Generating answers with the weights that the ranks hold, and grading them. Nothing here imports Ray."""
