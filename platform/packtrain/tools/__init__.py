"""What the commands other than `train` and `submit` do."""
