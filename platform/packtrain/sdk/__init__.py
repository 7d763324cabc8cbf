"""What the commands and Python programs both call. Only the names in `packtrain.__all__` are public."""
