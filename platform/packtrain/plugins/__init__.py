"""Code that a recipe names: finding it, checking it and carrying it to the ranks."""
