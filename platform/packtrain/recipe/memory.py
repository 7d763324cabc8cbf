"""How much device memory the fullest rank needs, and the micro-batch size that follows from it."""

from __future__ import annotations

from dataclasses import dataclass

from packtrain.recipe.layout import Layout, accumulation
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.sharding import even_split, stage_layers
from packtrain_models.tiling import BAND, LOGIT_ROWS, LONGEST_BANDED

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
    """`width` is the bytes in one number of the training precision."""
    zero, tp, hidden = recipe.parallel.zero, layout.tp, config.hidden_size
    tokens = micro * recipe.data.seq_len
    table = config.vocab_size * hidden / tp
    # For each token and layer: two residuals, q, k and v, attention's output, and gate and up; then what
    # selective recomputation drops: the two norms' outputs and SwiGLU's.
    residual = hidden / (tp if recipe.parallel.sequence else 1)
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    selective = 2 * residual + (heads + 2 * config.intermediate_size) / tp
    if device == "cpu" and width == 4 and recipe.data.seq_len <= LONGEST_BANDED:  # attention keeps its probabilities
        selective += config.num_attention_heads * (recipe.data.seq_len + BAND) / 2 / tp
    whole = selective + 2 * residual + config.intermediate_size / tp
    kept = {"none": whole, "selective": selective, "full": residual}[recipe.memory.recompute]
    stages = []
    for stage, layers in enumerate(stage_layers(config, layout.pp, recipe.data.seq_len)):
        last = stage == layout.pp - 1
        tables = 1 if layout.pp == 1 and config.tie_word_embeddings else (stage == 0) + last
        count = len(layers) * config.layer_weights / tp + tables * table
        part = count / layout.dp if zero else count
        in_flight = min(layout.pp - stage, accumulation(recipe.batch.global_size, layout.dp, micro))
        # The output layer's gradient needs a buffer of its own unless one chunk can add it straight to the total.
        direct = width == 4 and zero < 2 and tokens <= LOGIT_ROWS[device]
        logits = 4 * table * (not direct) + (4 + width % 4) * min(tokens, LOGIT_ROWS[device]) * config.vocab_size / tp
        # Both moments; master weights, unless the working ones serve; and the step's own flat copy of the gradient,
        # which ZeRO-2 in half precision does without and ZeRO-3 makes a piece at a time.
        masters = width < 4 or zero == 3
        flat_gradient = zero == 1 or (zero, width) in ((0, 2), (2, 4))
        per_element = 8 + 4 * masters + 4 * flat_gradient
        stages.append(
            RankMemory(
                weights=int(width * (part + table + 2 * config.layer_weights / tp if zero == 3 else count)),
                gradients=int(width * count if zero == 0 else 4 * (count if zero == 1 else part)),
                optimizer=0 if recipe.memory.offload and device == "cuda" else int(per_element * part),
                activations=int(width * tokens * (in_flight * len(layers) * kept + whole) + last * logits),
            )
        )
    return max(stages, key=lambda memory: memory.total)


def needed_memory(memory: RankMemory, device: str) -> int:
    """What the device must have for it."""
    return int(_FRAGMENTATION * memory.total) + RUNTIME[device]


def micro_size(recipe: Recipe, config: ModelConfig, layout: Layout, device: str, width: int, available: int) -> int:
    """The recipe's; for `auto`, the largest that is still faster, fits in `available` bytes and fills a pipeline."""
    rows = len(even_split(recipe.batch.global_size, layout.dp, 0))
    if recipe.batch.micro_size != "auto":
        return min(recipe.batch.micro_size, rows)
    # From ZeRO-2 on every micro-batch also sends the whole gradient, which on a CPU nothing hides.
    useful = _USEFUL_TOKENS[device] * (4 if device == "cpu" and recipe.parallel.zero > 1 and layout.dp > 1 else 1)
    size = max(1, min(useful // recipe.data.seq_len, rows // (4 * layout.pp if layout.pp > 1 else 1)))
    while size > 1 and rank_memory(recipe, config, layout, size, device, width).total > _HEADROOM * available:
        size -= 1
    return -(-rows // -(-rows // size))  # as many micro-batches, but even ones
