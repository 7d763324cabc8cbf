"""What serves only CPUs: oneDNN's products, banded attention and sums through shared memory."""
