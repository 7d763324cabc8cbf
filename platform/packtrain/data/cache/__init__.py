"""The token cache on a node's disk, and the store that all nodes reach."""
