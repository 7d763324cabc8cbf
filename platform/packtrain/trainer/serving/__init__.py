"""The ranks of the user's own loop, which wait for its calls."""
