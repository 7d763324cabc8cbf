"""Models in plain torch: their families, parallel layers, kernels and Hugging Face files. No Ray, no DeepSpeed.

Only `layers/`, the devices' backends and the sources of weights import torch, so that a driver need not.
"""
