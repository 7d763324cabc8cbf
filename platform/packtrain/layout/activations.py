"""A rank's activations: those of its blocks, which are measured, and those of the loss."""

from __future__ import annotations

import functools
from dataclasses import replace

from packtrain.layout.exact_layouts import leaf_count
from packtrain.layout.ranks import Layout
from packtrain.recipe.recipe import Recipe
from packtrain_models.activations.profile import ModelProfile
from packtrain_models.architecture import MemorySetting
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.placement import AxisPosition


def tile_count(recipe: Recipe, config: ModelConfig, layout: Layout, device: str, micro: int) -> int:
    """Return the number of tiles in each micro-batch of a phase.

    Even a short or empty micro-batch has that many, since ranks may exchange tokens in each tile. Tiles change the
    bits, so an exact run has them whatever it is asked to recompute.
    """
    if (
        not (recipe.train.exact or recipe.memory.recomputation == "full")
        or not config.architecture.takes_tiles
        or config.looks_ahead
    ):
        return 1
    for_a_sample = DEVICES[device].tiles(recipe.data.seq_len, layout.context)
    return micro * for_a_sample if for_a_sample > 1 else 1


def setting_of(
    recipe: Recipe, layout: Layout, device: str, width: int, capability: int | None, tiles: int = 1
) -> MemorySetting:
    """Return the `MemorySetting` of the first rank of a tensor-parallel group and of an expert-parallel group."""
    precision = "fp32" if width == 4 else "fp16" if recipe.train.precision == "fp16" else "bf16"
    return MemorySetting(
        tensor=AxisPosition(layout.tensor, 0),
        sequence=recipe.parallel.sequence and layout.tensor > 1,
        recompute=recipe.memory.recomputation,
        width=width,
        fused=recipe.train.compiles_on(device),
        pairs=recipe.objective.may_take_pairs,
        scores_first=not recipe.objective.takes_one_pass,
        top_classes=recipe.objective.top_classes,
        seq_len=recipe.data.seq_len,
        device=DEVICES[device],
        capability=capability,
        fast_paths=DEVICES[device].fast_paths(capability, precision),
        expert=AxisPosition(layout.expert, 0),
        context=layout.context,
        tiles=tiles,
        offloads=recipe.memory.offload_activations and DEVICES[device].has_own_memory,
        leaves=leaf_count(recipe, layout.tensor),
    )


@functools.lru_cache(maxsize=1024)
def measured_profile(config: ModelConfig, setting: MemorySetting, defers: bool = False) -> ModelProfile:
    """Return what each block needs. The first call imports torch, which takes a few seconds."""
    from packtrain_models.activations.measuring import profile_of

    # These change nothing within a block, so the settings that differ only in them share one measurement.
    return profile_of(config, replace(setting, offloads=False, top_classes=0, scores_first=False), defers)


def loss_activations(config: ModelConfig, setting: MemorySetting, tokens: int, in_softmax: bool) -> float:
    """Return the bytes that the loss needs for a whole micro-batch, whose logits come a chunk of tokens at a time."""
    hidden_bytes = setting.width * config.hidden_size
    columns = -(-config.vocab_size // setting.tensor.ranks)
    # A chunk's logits, which only fused kernels leave in 16 bits, and its hidden states with their fp32 gradient.
    logit_bytes: float = (
        setting.device.unfused_logit_bytes(setting.width) if in_softmax and not setting.fused else setting.width
    )
    leaves = setting.leaves_per_rank
    logit_bytes = (logit_bytes + 4 * (leaves - 1)) / leaves  # all leaves but the one in hand have theirs in fp32
    if setting.top_classes:  # its logits stay as they are, and a narrow block at a time is widened
        logit_bytes = setting.width + 12 * min(setting.device.logit_columns / columns, 1) * (not setting.fused)
    logit_bytes += setting.width * bool(config.architecture.logits.cap)  # the cap's slope
    in_chunk = (
        logit_bytes * columns + 4 * config.hidden_size + hidden_bytes * (1 + (setting.width < 4) + setting.scores_first)
    )
    outside = 2 * setting.between_layers(config.hidden_size) + hidden_bytes * (2 if setting.sequence else 1)
    outside += hidden_bytes * (leaves - 1)  # each leaf has its own term of the hidden states' gradient
    if setting.tiles > 1:  # of the tiles that are done, only the input and the gradient remain
        outside = 2 * setting.between_layers(config.hidden_size) + (outside - hidden_bytes) / setting.tiles
    return min(tokens / setting.tiles, setting.device.logit_rows) * in_chunk + tokens * outside
