"""Loading a recipe and validating it."""
