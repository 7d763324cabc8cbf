"""Saving the newest snapshot after the driver is lost: the nodes write it, and the next driver commits it."""
