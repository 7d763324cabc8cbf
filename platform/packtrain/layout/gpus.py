"""GPUs' rated figures, from their makers' data sheets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from packtrain.errors import InputError


@dataclass(frozen=True)
class Gpu:
    """Holds the rated figures of one GPU model."""

    name: str
    half: float  # dense TFLOP/s of the 16-bit tensor cores
    single: float  # TFLOP/s in plain fp32, since Packtrain leaves TF32 off
    memory: float  # GiB
    bandwidth: float  # GB/s, of its memory
    link: float  # GB/s in one direction, to the other GPUs of its node
    capability: int  # the major compute capability

    def flops(self, precision: str) -> float:
        """Return the rated FLOP/s in this precision."""
        return (self.single if precision == "fp32" else self.half) * 1e12


# A name's first match counts.
_RATED = (
    Gpu("GB200", 2500, 80, 186, 8000, 900, 10),
    Gpu("B200", 2250, 75, 180, 7700, 900, 10),
    Gpu("H200 NVL", 835, 60, 140, 4800, 64, 9),
    Gpu("H100 NVL", 835, 60, 93, 3900, 64, 9),
    Gpu("H100 PCIe", 756, 51, 80, 2000, 64, 9),
    Gpu("H800 PCIe", 756, 51, 80, 2000, 64, 9),
    Gpu("GH200", 989, 67, 96, 4000, 450, 9),
    Gpu("H200", 989, 67, 140, 4800, 450, 9),
    Gpu("H100", 989, 67, 80, 3350, 450, 9),
    Gpu("H800", 989, 67, 80, 3350, 200, 9),
    Gpu("H20", 148, 44, 96, 4000, 450, 9),
    Gpu("A100 PCIe", 312, 19.5, 80, 1935, 32, 8),
    Gpu("A100 40GB", 312, 19.5, 40, 1555, 300, 8),
    Gpu("A100", 312, 19.5, 80, 2039, 300, 8),
    Gpu("A800", 312, 19.5, 80, 2039, 200, 8),
    Gpu("L40S", 362, 91.6, 45, 864, 32, 8),
    Gpu("L40", 181, 90.5, 45, 864, 32, 8),
    Gpu("L4", 121, 30.3, 22.5, 300, 32, 8),
    Gpu("A10G", 70, 35, 22.5, 600, 32, 8),
    Gpu("A10", 125, 31.2, 22.5, 600, 32, 8),
    Gpu("A40", 149.7, 37.4, 45, 696, 32, 8),
    Gpu("A6000", 154.8, 38.7, 48, 768, 32, 8),
    Gpu("RTX 5090", 209.5, 104.8, 32, 1792, 64, 12),
    Gpu("RTX 4090", 165.2, 82.6, 24, 1008, 32, 8),
    Gpu("RTX 3090", 71, 35.6, 24, 936, 32, 8),
    Gpu("V100", 125, 15.7, 32, 900, 150, 7),
    Gpu("T4", 65, 8.1, 15, 320, 16, 7),
)


def find_gpu(name: str) -> Gpu | None:
    """Look a GPU up by the words of a driver's or a user's name for it, and return None if it is not listed.

    A memory size in the name replaces the listed one, as in V100-16GB.
    """
    name = re.sub(r"(\d)\s*GI?B?\b", r"\1GB", name.upper().replace("A10G", "A10G_").replace("RTX", "RTX "))
    words = set(re.findall(r"[A-Z0-9]+", name))
    gpu = next((rated for rated in _RATED if set(rated.name.upper().split()) <= words), None)
    size = re.search(r"\b(\d+)GB\b", name)
    return replace(gpu, memory=int(size[1])) if gpu and size and abs(int(size[1]) / gpu.memory - 1) > 0.1 else gpu


def named_gpu(name: str) -> Gpu:
    """Return the GPU that `--gpu` names, or raise an error that lists the known ones."""
    if gpu := find_gpu(name):
        return gpu
    raise InputError(f"--gpu {name} is unknown; the known ones are {', '.join(gpu.name for gpu in _RATED)}")


def rated_flops(device_name: str, precision: str) -> float | None:
    """Return the GPU's rated FLOP/s, or None if it is not listed: no MFU is better than a wrong one."""
    gpu = find_gpu(device_name)
    return gpu.flops(precision) if gpu else None


def weakest_of(cards: Sequence[Gpu]) -> Gpu:
    """Return a card with the least of each figure. All ranks wait for the slowest, and any may get the smallest."""
    name = " or ".join(dict.fromkeys(card.name for card in cards))
    figures = {key: min(vars(card)[key] for card in cards) for key in vars(cards[0]) if key != "name"}
    return Gpu(name, **figures)


def described_gpu(name: str, memory_bytes: int, capability: int) -> Gpu:
    """Return the figures of a card that a node reports.

    A card that is not listed is taken for a PCIe card with the rates of its generation's data-centre model.
    """
    typical = "V100" if capability < 8 else "A100" if capability == 8 else "H100"
    rated = find_gpu(name) or replace(named_gpu(typical), name=name, link=named_gpu("A100 PCIe").link)
    return replace(rated, memory=memory_bytes / 2**30, capability=capability)
