"""Long samples: sharing their tokens among the ranks of a context-parallel group, and cutting them into tiles."""
