"""GPUs' rated dense peaks, in TFLOP/s."""

import re

# 16-bit tensor cores, then plain fp32 (Packtrain leaves TF32 off). A name's first match counts.
_RATED = (
    (r"GB200", 2500, 80),
    (r"B200", 2250, 75),
    (r"H(100|200) NVL", 835, 60),
    (r"H(100|800) PCIe", 756, 51),
    (r"G?H200|H100|H800", 989, 67),
    (r"H20", 148, 44),
    (r"A100|A800", 312, 19.5),
    (r"L40S", 362, 91.6),
    (r"L40", 181, 90.5),
    (r"L4", 121, 30.3),
    (r"A10G", 70, 35),
    (r"A10", 125, 31.2),
    (r"A40", 149.7, 37.4),
    (r"A6000", 154.8, 38.7),
    (r"RTX 4090", 165.2, 82.6),
    (r"RTX 3090", 71, 35.6),
    (r"V100", 125, 15.7),
    (r"T4", 65, 8.1),
)


def rated_flops(device_name: str, precision: str) -> float | None:
    """None for a card that is not listed: no MFU is better than a wrong one."""
    for pattern, half, single in _RATED:
        if re.search(rf"\b({pattern})\b", device_name, re.IGNORECASE):
            return (single if precision == "fp32" else half) * 1e12
    return None
