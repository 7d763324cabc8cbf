"""Everything that can be checked and worked out before a worker starts."""
