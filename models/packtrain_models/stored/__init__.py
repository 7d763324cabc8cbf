"""Tensors as they lie in safetensors files, and decoding them. torch is imported only when values are read."""
