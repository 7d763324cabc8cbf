"""Any causal language model of Transformers': it supplies the layers, and Packtrain all that is around them.

Only `architecture.py` is free of torch. A rank's supervisor unpickles it, and never calls the rest.
"""
