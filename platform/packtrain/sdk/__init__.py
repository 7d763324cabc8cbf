"""What `packtrain.__all__` exports."""
