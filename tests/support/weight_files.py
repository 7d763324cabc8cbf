"""Changing the tensors in a safetensors file."""

from safetensors.torch import load_file, save_file


def rewrite(path, change):
    save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"})
