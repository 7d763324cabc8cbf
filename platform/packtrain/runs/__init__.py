"""The run folder: its format, its lock, its records, and the committing of checkpoints."""
