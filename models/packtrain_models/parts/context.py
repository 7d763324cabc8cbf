"""The memory of attention that takes its keys a part at a time, as `layers/context_attention.py` does."""

from __future__ import annotations

from packtrain_models.architecture import Setting
from packtrain_models.devices.sizes import CUDA, AttentionKernel


def keys_for_a_query(on: Setting, window: int | None) -> tuple[float, float, float]:
    """For each of a tile's queries on one rank: the keys that come with the tile, in one round, and in all others."""
    length = on.seq_len // (2 if on.pairs else 1)
    span = on.seq_len / (on.device.tiles(on.seq_len, on.context) if on.tiles > 1 else 1)
    if window and window < length:
        stretches = 1 if on.context == 1 else 2 * on.context
        return min(1 + window * stretches / min(span, length), max(on.context, 2)), 0, 0
    far = min(max(on.device.keys_at_once // span, 1) * span, length - span) if length > span else 0
    return on.context + 0.5 * (on.context > 1), far * on.context / span, max(length - span - far, 0) * on.context / span


def in_parts_of_the_keys(
    on: Setting, q: float, kv: float, heads: int, window: int | None, kernel: AttentionKernel
) -> tuple[float, float]:
    """For each query, the most bytes that it makes in the forward and in the backward pass. `q` and `kv` are bytes."""
    near, far, further = keys_for_a_query(on, window)
    travels = on.context > 1
    wide = 4 / on.width
    is_plain = not kernel.takes_packed_documents  # it then sums in fp32 as it goes
    tokens = on.own_length / (on.device.tiles(on.seq_len, on.context) if on.tiles > 1 else 1)
    rectangle = 4 * heads * CUDA.plain_queries * CUDA.plain_keys / tokens * (is_plain and on.device is CUDA)
    rectangle *= min(tokens / CUDA.plain_queries, 1) * min((window or on.seq_len) / CUDA.plain_keys, 1)
    summing = wide * is_plain
    narrowed = not is_plain or on.width < 4  # whether the results are further tensors
    forward = kv * near * travels + max(kv * near * travels, q * (summing + narrowed) + 2 * rectangle)
    backward = kv * near * travels + (q + kv * near) * (summing + narrowed) + 2 * rectangle
    backward = max(backward, q + kv * (2 * near + wide * (on.tiles == 1)))
    if far:
        forward = max(forward, q * (1 + 2 * wide) + kv * (far + max(far, 2 * min(further, far))) * travels + rectangle)
        # The next round is on its way here, and the gradients of the one before are on their way back.
        in_transit = (far + 2 * min(further, 2 * far)) * travels
        backward = max(backward, q * (1 + wide) + kv * (far * (2 + summing) + in_transit) + 2 * rectangle)
    return forward, backward
