"""The run folder: its format, its lock, its one writer, and exports from it."""
