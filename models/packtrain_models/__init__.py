"""Models in plain torch, without Ray or DeepSpeed: their families, parallel layers, kernels and Hugging Face files.

Only `layers/`, the devices' backends and the sources of weights import torch, so that a driver need not.
"""
