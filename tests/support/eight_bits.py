"""A toy format for quantised weights, written as a user would write one outside the package."""

import torch

from packtrain_models.quantization import Quantization


class EightBits(Quantization):
    """Each value becomes one of 255 evenly spaced levels, up to the largest magnitude in its block."""

    name = "toy_int8"
    block_size = 18  # no power of two, so that nothing can rely on the sizes of the built-in format
    code_bytes = 18

    def quantize(self, blocks):
        scales = blocks.abs().amax(1) / 127
        levels = (blocks / scales.clamp(min=1e-30)[:, None]).round()
        return (levels + 128).to(torch.uint8), scales

    def dequantize(self, codes, scales, dtype):
        return ((codes.float() - 128) * scales[:, None]).to(dtype)
