"""How much device memory the fullest rank needs, and the micro-batch size that follows from it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from packtrain.layout.ranks import Layout, accumulation
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import EMBEDDING, TensorSpec
from packtrain_models.sharding import box_of, even_split, stage_layers
from packtrain_models.tiling import BAND, BUCKET_ELEMENTS, LOGIT_ROWS, LONGEST_BANDED

BYTES_PER_VALUE = {"fp32": 4, "bf16": 2, "fp16": 2}
# Past this many tokens a larger micro-batch is no faster.
_USEFUL_TOKENS = {"cpu": 1024, "cuda": 16384}
_HEADROOM = 0.85
# Beside the tensors: on a CPU, Python and its libraries; on a GPU, CUDA's context and NCCL's buffers.
RUNTIME = {"cpu": 440 << 20, "cuda": 2 << 30}
_FRAGMENTATION = 1.05


@dataclass(frozen=True)
class RankMemory:
    """Bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


def rank_memory(recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str, width: int) -> RankMemory:
    """The fullest rank's. `width` is the bytes in one number of the training precision."""
    return max(stage_memories(recipe, config, layout, micro, device, width), key=lambda memory: memory.total)


class StageWeights(NamedTuple):
    """Elements on the fullest rank of a pipeline stage."""

    total: int
    trained: int
    slots: int  # of the optimiser


@functools.lru_cache(maxsize=256)
def stage_weights(config: ModelConfig, tp: int, pp: int, seq_len: int) -> list[StageWeights]:
    stage_of = {layer: stage for stage, layers in enumerate(stage_layers(config, pp, seq_len)) for layer in layers}
    held: list[list[TensorSpec]] = [[] for _ in range(pp)]
    for spec in config.parameters.values():
        held[stage_of[spec.layer] if isinstance(spec.layer, int) else {"input": 0, "output": -1}[spec.layer]].append(
            spec
        )
    if pp > 1 and config.tie_word_embeddings:
        held[-1].append(config.parameters[EMBEDDING])
    stages = []
    for specs in held:
        sizes = [(box_of(spec, config, tp, 0).size, spec) for spec in specs]
        trained = sum(size for size, spec in sizes if spec.trains)
        slots = sum(size * len(spec.slots) for size, spec in sizes)
        stages.append(StageWeights(sum(size for size, _ in sizes), trained, slots))
    return stages


def stage_memories(
    recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str, width: int
) -> list[RankMemory]:
    zero, seq_len = recipe.parallel.zero, recipe.data.seq_len
    table, layer = config.vocab_size * config.hidden_size / layout.tp, config.layer_weights / layout.tp
    kept, in_layer, in_loss = _activation_bytes(recipe, config, layout.tp, micro * seq_len, device, width)
    boundary = width * micro * seq_len * config.hidden_size / (layout.tp if recipe.parallel.sequence else 1)
    # A layer that the backward pass does not reach keeps nothing.
    depths = (sum(n >= config.first_trained_layer for n in each) for each in stage_layers(config, layout.pp, seq_len))
    stages = []
    owners = layout.dp if zero else 1  # the ranks that share the master weights and the optimiser's slots
    for stage, (depth, count) in enumerate(
        zip(depths, stage_weights(config, layout.tp, layout.pp, seq_len), strict=True)
    ):
        in_flight = min(layout.pp - stage, accumulation(recipe.batch.global_size, layout.dp, micro))
        # Each micro-batch's output stays until its gradient has come back.
        handed_on = (in_flight + 1) * boundary if stage < layout.pp - 1 else 0
        masters = 4 if width < 4 or recipe.memory.offload else 0  # in fp32 the working weights serve
        optimizer = (
            0 if recipe.memory.offload and device == "cuda" else (4 * count.slots + masters * count.trained) / owners
        )
        # From ZeRO-2 on, the output layer's whole gradient exists from the loss until it has been sent.
        in_transit = table if config.output_trains else min(count.trained, BUCKET_ELEMENTS[device])
        gradients = count.trained / owners + in_transit if zero > 1 and layout.dp > 1 else count.trained
        if recipe.train.exact:  # the sums are twice as wide, and each bucket and the rank's own part are in fp32 too
            gradients = (
                2 * (gradients - in_transit * (zero > 1 and layout.dp > 1)) + count.trained / owners + in_transit
            )
        # The peak comes in the last layer's backward pass or just before, in the loss. ZeRO-3 then holds these whole.
        moments = [(in_layer, layer), (in_loss, table)] if stage == layout.pp - 1 else [(in_layer, layer)]
        candidates = (
            RankMemory(
                weights=int(width * (count.total / owners + gathered if zero == 3 and layout.dp > 1 else count.total)),
                gradients=int(4 * gradients),
                optimizer=int(optimizer),
                activations=int(in_flight * depth * kept + temporaries + handed_on),
            )
            for temporaries, gathered in moments
        )
        stages.append(max(candidates, key=lambda memory: memory.total))
    return stages


def _activation_bytes(
    recipe: Recipe, config: ModelConfig, tp: int, tokens: int, device: str, width: int
) -> tuple[float, float, float]:
    """For one micro-batch: what a layer keeps, what its backward pass adds for a moment, and what the loss does."""
    hidden, inner = config.hidden_size, config.intermediate_size / tp
    # For each token and layer: two residuals, q, k and v, attention's output, and gate and up; then what
    # selective recomputation drops: the two norms' outputs and SwiGLU's.
    residual = hidden / (tp if recipe.parallel.sequence else 1)
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim / tp
    selective = 2 * residual + heads + 2 * inner
    if config.qk_norm:  # the norms keep q and k as they were, and with them the projection's copy of v
        selective += (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim / tp
    if device == "cpu" and width == 4 and recipe.data.seq_len <= LONGEST_BANDED:  # attention keeps its probabilities
        selective += config.num_attention_heads * (recipe.data.seq_len + BAND) / 2 / tp
    if recipe.objective.kind != "lm":  # of pairs, attention's output is kept whole and without the shared beginnings
        selective += config.num_attention_heads * config.head_dim / tp
    # A projection keeps its input only if its own weight trains, and each LoRA target its product with A.
    names = [name for name, spec in config.parameters.items() if spec.layer == config.num_hidden_layers - 1]
    ranks = sum(config.parameters[name].shape[0] for name in names if name.endswith(".lora_A.weight"))
    trained = " ".join(name for name in names if config.parameters[name].trains)
    inputs = {"[qkv]_proj.weight": residual, "(gate|up)_proj.weight": residual, "down_proj.weight": inner}
    selective += ranks
    whole = selective + sum(size for pattern, size in inputs.items() if re.search(pattern, trained))
    kept = {"none": whole, "selective": selective, "full": residual}[recipe.memory.recompute]
    # The gradients of the residual and of gate and up, and whatever is computed again.
    for_lora = inner if "down_proj.lora_A" in trained and "down_proj.weight" not in trained else 0
    again = {"none": for_lora, "selective": inner, "full": whole - residual + for_lora}[recipe.memory.recompute]
    in_layer = residual + 2 * inner + again
    # A chunk's logits, which only fused kernels leave in 16 bits, and its hidden states with their fp32 gradient.
    rows, logit_width = min(tokens, LOGIT_ROWS[device]), width if recipe.train.compiles_on(device) else 4
    chunk = rows * (logit_width * config.vocab_size / tp + (4 + width) * hidden)
    in_loss = chunk + width * tokens * (2 * residual + hidden * (2 if recipe.parallel.sequence else 1))
    return width * tokens * kept, width * tokens * in_layer, in_loss


def needed_memory(tensor_bytes: int, device: str) -> int:
    """What the device must have for tensors of this size."""
    return int(_FRAGMENTATION * tensor_bytes) + RUNTIME[device]


def micro_size(
    recipe: Recipe, config: ModelConfig, layout: Layout, device: str, width: int, available: int, nodes: int = 1
) -> int:
    """The recipe's; for `auto`, the largest that is still faster, fits in `available` bytes and fills a pipeline."""
    rows = len(even_split(recipe.batch.global_size, layout.dp, 0))
    if recipe.batch.micro_size != "auto":
        return min(recipe.batch.micro_size, recipe.batch.global_size if recipe.train.exact else rows)
    if recipe.train.exact:  # it holds at every replica count: each must get work at the most, and it fit at the fewest
        rows = len(even_split(recipe.batch.global_size, max(recipe.parallel.replicas[1], layout.dp), 0))
        layout, nodes = replace(layout, dp=min(recipe.parallel.replicas[0], layout.dp)), 1
    # From ZeRO-2 on every micro-batch also sends the whole gradient. Between nodes, the longer the last backward pass
    # and the first forward pass, the more of the gradients and the weights travel while they run.
    sends_much = layout.dp > 1 and (recipe.parallel.zero > 1 or nodes > 1)
    useful = _USEFUL_TOKENS[device] * (4 if device == "cpu" and sends_much else 1)
    size = max(1, min(useful // recipe.data.seq_len, rows // (4 * layout.pp if layout.pp > 1 else 1)))
    while size > 1 and rank_memory(recipe, config, layout, size, device, width).total > _HEADROOM * available:
        size -= 1
    return -(-rows // -(-rows // size))  # as many micro-batches, but even ones
