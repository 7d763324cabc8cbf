"""What serves only GPUs: the choice of an attention kernel, and products that widen as they add."""
