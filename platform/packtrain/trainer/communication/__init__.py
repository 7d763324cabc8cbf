"""A rank's process groups, connecting them, and timing the waits for them."""
