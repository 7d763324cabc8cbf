"""All that differs between a CPU and a GPU. `sizes` has the figures, and `backend` the operations."""
