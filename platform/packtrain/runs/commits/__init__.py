"""A run's checkpoints as its history: committing and keeping them, branching from one, and rolling back."""
