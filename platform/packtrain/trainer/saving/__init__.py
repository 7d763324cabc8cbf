"""A rank's snapshots and checkpoints: when it takes them, and how it copies and loads its state."""
