"""The torch modules that a family's parts build, with their kernels and their backward passes."""
