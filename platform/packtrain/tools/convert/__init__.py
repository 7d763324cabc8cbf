"""`convert`: from another tool's launch file to a recipe."""
