"""Training any causal language model of Transformers, which supplies the layers while Packtrain does all around them.

Only `architecture.py` is free of torch. A rank's supervisor unpickles it, and never calls the rest.
"""
