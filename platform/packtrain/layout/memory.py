"""How much device memory the fullest rank needs, and the micro-batch size and the schedule that follow from it."""

from __future__ import annotations

import bisect
import functools
import math
from dataclasses import replace

from packtrain.layout.activations import setting_of, tile_count
from packtrain.layout.ranks import Layout, accumulation
from packtrain.layout.stage_memory import RankMemory, StageMemory
from packtrain.layout.stages import StageWeights, stage_ranks, stage_weights
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.placement import even_split

BYTES_PER_VALUE = {"fp32": 4, "bf16": 2, "fp16": 2}
_HEADROOM = 0.85
_FRAGMENTATION = 1.05
_MOST_BYTES_FOR_A_PARAMETER = 64
_MOST_BYTES_FOR_A_VALUE = 16  # that is an input or an output of a matrix, or an attention score
ESTIMATE_ERROR = 0.05  # the share by which `plan` allows for the estimate being too low; a rare one is lower still


def rank_memory(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    micro: int,
    device: str,
    width: int,
    deferred: int = 0,
    *,
    capability: int | None,
) -> RankMemory:
    """Estimate the device memory of the fullest rank at its peak.

    `width` is the bytes in one number of the training precision, and `deferred` the schedule's `most_deferred`.
    `capability` is the GPU's major compute capability, which decides its attention kernel. It is None for a CPU, and
    for a GPU that is not known yet, which is then taken to have flash attention.
    """
    setting = setting_of(recipe, layout, device, width, capability, tile_count(recipe, config, layout, device, micro))
    stages = stage_ranks(config, layout.pipeline, setting)
    memories = (
        StageMemory(recipe, config, layout, micro, stage, deferred, rows).fullest()
        for rows in _shares_of_the_batch(recipe, layout, micro)
        for stage in stages
    )
    return max(memories, key=lambda memory: memory.total)


def is_plainly_small(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, room: float) -> bool:
    """Return whether a rank fits in `room` bytes by a wide margin, so that no estimate is needed.

    An estimate imports torch, and a small run would otherwise spend a good part of its start on that.
    """
    return generous_bound(recipe, config, layout, micro) < room


def generous_bound(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int) -> float:
    """Return a number of bytes that a rank's tensors stay far below, without importing torch."""
    if (
        config.implementation != "native" or config.vision
    ):  # torch is imported already, and nothing is known of what the layers keep
        return math.inf
    length = recipe.data.seq_len
    parameters, values_of_a_token = _coarse_sizes(config, length)
    tokens = micro * length * layout.pipeline
    return _MOST_BYTES_FOR_A_PARAMETER * parameters + _MOST_BYTES_FOR_A_VALUE * tokens * values_of_a_token


@functools.lru_cache(maxsize=64)
def _coarse_sizes(config: ModelConfig, seq_len: int) -> tuple[int, int]:
    """Count the parameters, and one token's attention scores and inputs and outputs of matrices."""
    matrices = (spec.shape for spec in config.parameters.values() if len(spec.shape) > 1)
    widths = sum(math.prod(shape[:-1]) + shape[-1] for shape in matrices)
    scores = sum(work.heads * seq_len for layer in config.architecture.layers for work in layer.attention)
    return config.parameter_count, widths + scores


def least_state_bytes(recipe: Recipe, config: ModelConfig, layout: Layout, device: str, width: int) -> float:
    """Return a quick lower bound on `rank_memory`: the fullest rank's weights, gradients and optimiser state."""
    zero = recipe.parallel.zero
    is_offloaded = recipe.memory.offload and DEVICES[device].has_own_memory

    def state_bytes(stage: StageWeights) -> float:
        whole = stage.whole
        partition = stage.partition(layout) if zero else whole
        optimizer = 0 if is_offloaded else 4 * (partition.slots + partition.trained * (width < 4))
        gradients = 4 * (partition if zero > 1 else whole).trained
        return (partition if zero == 3 else whole).bytes(width) + gradients + optimizer

    return max(map(state_bytes, set(stage_weights(config, layout, recipe.data.seq_len))))


def _shares_of_the_batch(recipe: Recipe, layout: Layout, micro: int) -> set[int]:
    """Return the numbers of samples that the fullest replica may have.

    In a pipeline that may be a replica with one sample less, since memory peaks at the last micro-batch, which is then
    a full one.
    """
    size = recipe.batch.global_size
    if recipe.train.exact:
        return {min(accumulation(size, layout.data, micro) * micro, size)}
    most = len(even_split(size, layout.data, 0))
    return {most, size // layout.data or most} if layout.pipeline > 1 else {most}


def needed_memory(tensor_bytes: int, device: str) -> int:
    """Return the memory that a device needs for tensors of this size, with fragmentation and the runtime's share."""
    return int(_FRAGMENTATION * tensor_bytes) + DEVICES[device].runtime_bytes


def surely_needed(estimated_bytes: int, device: str) -> int:
    """Return the memory that a device needs even if the estimate is too low by the whole of `ESTIMATE_ERROR`."""
    return needed_memory(int(estimated_bytes / (1 - ESTIMATE_ERROR)), device)


def micro_size(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    device: str,
    width: int,
    available: int,
    nodes: int = 1,
    *,
    capability: int | None,
) -> int:
    """Return the micro-batch size that the recipe states, or choose one for `auto`.

    The choice is the largest size that is still faster, fits in `available` bytes and keeps a pipeline full.
    """
    rows = len(even_split(recipe.batch.global_size, layout.data, 0))
    if recipe.micro_size != "auto":
        return min(recipe.micro_size, recipe.batch.global_size if recipe.train.exact else rows)
    if recipe.train.exact:
        # One size serves every replica count. It must leave work for each of the most replicas, and fit on the fewest.
        rows = len(even_split(recipe.batch.global_size, max(recipe.parallel.replicas[1], layout.data), 0))
        layout = replace(layout, data=min(recipe.parallel.replicas[0], layout.data))
        nodes = 1
    # From ZeRO-2 on every micro-batch also sends the whole gradient. Between nodes, the longer the last backward pass
    # and the first forward pass, the more of the gradients and the weights travel while they run.
    sends_much = layout.holders > 1 and (recipe.parallel.zero > 1 or nodes > 1)
    useful = DEVICES[device].useful_tokens_when_sending if sends_much else DEVICES[device].useful_tokens
    size = max(
        1,
        min(
            useful * layout.context // recipe.data.seq_len, rows // (4 * layout.pipeline if layout.pipeline > 1 else 1)
        ),
    )
    room = _HEADROOM * available
    while size > 1 and not is_plainly_small(recipe, config, layout, size, room):
        if rank_memory(recipe, config, layout, size, device, width, capability=capability).total <= room:
            break
        size -= 1
    return -(-rows // -(-rows // size))  # as many micro-batches, but even ones


def useful_deferred(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str) -> int:
    """Return how many micro-batches' weight gradients a pipeline stage would defer if it had memory for all."""
    later_stages = stage_weights(config, layout, recipe.data.seq_len)[1:]
    if recipe.parallel.schedule == "1f1b" or not any(stage.deferrable for stage in later_stages):
        return 0
    if tile_count(recipe, config, layout, device, micro) > 1:  # the factors of all tiles would have to wait
        return 0
    return min(layout.pipeline, accumulation(recipe.batch.global_size, layout.data, micro))


def most_deferred(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    micro: int,
    device: str,
    width: int,
    available: int,
    *,
    capability: int | None,
) -> int:
    """Return how many micro-batches' weight gradients a pipeline stage may defer.

    That is as many as shorten the bubble and fit in `available` bytes.
    """
    if not (useful := useful_deferred(recipe, config, layout, micro, device)):
        return 0

    def is_too_many(count: int) -> bool:
        needed = rank_memory(recipe, config, layout, micro, device, width, count, capability=capability).total
        return needed > _HEADROOM * available or surely_needed(needed, device) > available

    if is_plainly_small(recipe, config, layout, micro, _HEADROOM * available) or not is_too_many(useful):
        return useful
    return 0 if is_too_many(1) else 1 + bisect.bisect(range(2, useful), False, key=is_too_many)
