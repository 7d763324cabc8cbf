"""How much device memory the fullest rank needs, and the micro-batch size and the schedule that follow from it."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from packtrain.layout.activations import Setting, layer_activations, loss_activations, norm_backward
from packtrain.layout.ranks import Layout, accumulation
from packtrain.layout.schedule import StageSchedule
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.parameters import EMBEDDING, NEW_ROWS, Split, is_adapter, is_deferrable
from packtrain_models.sharding import HeadSplit, box_of, even_split, stage_layers
from packtrain_models.tiling import BUCKET_ELEMENTS, EXACT_AT_ONCE, LOGIT_ROWS

BYTES_PER_VALUE = {"fp32": 4, "bf16": 2, "fp16": 2}
# Past this many tokens a larger micro-batch is no faster.
_USEFUL_TOKENS = {"cpu": 1024, "cuda": 16384}
_HEADROOM = 0.85
# Beside the tensors: on a CPU, Python and its libraries; on a GPU, CUDA's context and NCCL's buffers.
RUNTIME = {"cpu": 440 << 20, "cuda": 2 << 30}
_FRAGMENTATION = 1.05
ESTIMATE_ERROR = 0.05  # the most by which the estimate may differ from a trace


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


def rank_memory(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    micro: int,
    device: str,
    width: int,
    deferred: int = 0,
    capability: int | None = None,
) -> RankMemory:
    """The fullest rank's, at its fullest moment.

    `width` is the bytes in one number of the training precision, and `deferred` the schedule's `most_deferred`. A GPU
    whose `capability` is not known is taken to have flash attention.
    """
    has_flash = width < 4 and (capability or 8) >= 8 and config.head_dim % 8 == 0 and config.head_dim <= 256
    setting = Setting(
        tp=layout.tp,
        tensor_rank=0,
        sequence=recipe.parallel.sequence and layout.tp > 1,
        recompute=recipe.memory.recompute,
        width=width,
        fused=recipe.train.compiles_on(device),
        pairs=recipe.objective.kind != "lm",
        seq_len=recipe.data.seq_len,
        attention="cpu" if device == "cpu" else "flash" if has_flash else "general",
    )
    stages = _stages(config, layout.pp, setting)
    memories = (_StageMemory(recipe, config, layout, micro, device, stage, deferred).fullest() for stage in stages)
    return max(memories, key=lambda memory: memory.total)


def unlike_tensor_ranks(config: ModelConfig, tp: int) -> list[int]:
    """The first rank of a group to have each share of the attention heads. It also has the most of all else."""
    shares: dict[tuple[int, ...], int] = {}
    for index in range(tp):
        heads = HeadSplit.of(config.num_attention_heads, config.num_key_value_heads, tp, index)
        shares.setdefault((len(heads.queries), len(heads.owned), len(heads.attended)), index)
    return list(shares.values())


class StageWeights(NamedTuple):
    """Elements on one rank of a pipeline stage."""

    total: int
    trained: int
    slots: int  # of the optimiser
    deferrable: int  # of those that train, the matrices whose gradients the schedule may put off


@functools.lru_cache(maxsize=256)
def stage_weights(config: ModelConfig, tp: int, pp: int, seq_len: int, tensor_rank: int = 0) -> list[StageWeights]:
    stage_of = {layer: stage for stage, layers in enumerate(stage_layers(config, pp, seq_len)) for layer in layers}
    held: list[list[str]] = [[] for _ in range(pp)]
    for name, spec in config.parameters.items():
        held[stage_of[spec.layer] if isinstance(spec.layer, int) else {"input": 0, "output": -1}[spec.layer]].append(
            name
        )
    if pp > 1 and config.tie_word_embeddings:
        held[-1] += [name for name in (EMBEDDING, NEW_ROWS[EMBEDDING]) if name in config.parameters]
    stages = []
    for names in held:
        total = trained = slots = deferrable = 0
        for name in names:
            spec = config.parameters[name]
            size = box_of(spec, config, tp, tensor_rank).size
            total += size
            trained += size * spec.trains
            slots += size * len(spec.slots)
            deferrable += size * (spec.trains and is_deferrable(name, spec))
        stages.append(StageWeights(total, trained, slots, deferrable))
    return stages


class _Stage(NamedTuple):
    """What does not depend on the batch or on ZeRO, for one rank of a stage. Activations are bytes for each token."""

    number: int
    on: Setting
    weights: StageWeights
    kept: float
    deferred: float
    in_layers: float  # the most that a pass through the layers has at once, with what the earlier ones keep
    in_layers_deferring: float
    until_first_gradient: float  # the same, until the backward pass has completed one matrix's gradient
    masks: float  # bytes, whatever the tokens
    matrices: tuple[int, ...]  # the elements in each of a layer's four, from the last to the first
    largest_trained: int  # of its layers' matrices
    next_trained: int  # the largest of the others, which is sent while that one is filled
    trained_in_layers: int


@functools.lru_cache(maxsize=1024)
def _stages(config: ModelConfig, pp: int, setting: Setting) -> list[_Stage]:
    stages = []
    for tensor_rank in unlike_tensor_ranks(config, setting.tp):
        on = replace(setting, tensor_rank=tensor_rank)
        weights = stage_weights(config, on.tp, pp, on.seq_len, tensor_rank)
        for index, numbers in enumerate(stage_layers(config, pp, on.seq_len)):
            layers = [layer_activations(config, number, on) for number in numbers]
            before = [0, *itertools.accumulate(layer.kept for layer in layers)]
            deferred = [0, *itertools.accumulate(layer.deferred for layer in layers)]
            plain = [before[n] + max(layer.forward, layer.backward) for n, layer in enumerate(layers)]
            deferring = [
                before[n] + layer.backward_deferring + deferred[-1] - deferred[n + 1] for n, layer in enumerate(layers)
            ]
            trained = _matrix_sizes(config, on, numbers, trained_only=True)
            stage = _Stage(
                number=index,
                on=on,
                weights=weights[index],
                kept=before[-1],
                deferred=deferred[-1],
                in_layers=max(plain, default=0),
                in_layers_deferring=max(plain + deferring, default=0),
                until_first_gradient=before[-2] + layers[-1].until_first_gradient if layers else 0,
                masks=max((layer.mask for layer in layers), default=0),
                matrices=tuple(reversed(_matrix_sizes(config, on, range(1), trained_only=False))),
                largest_trained=max(trained, default=0),
                next_trained=max((size for size in trained if size < max(trained)), default=max(trained, default=0)),
                trained_in_layers=sum(trained),
            )
            stages.append(stage)
    return stages


def _matrix_sizes(config: ModelConfig, on: Setting, layers: range, trained_only: bool) -> list[int]:
    """A rank's parameters in these layers, in their order of use. Projections with one input are one parameter."""
    sizes = Counter[object]()
    fused = {Split.QUERY_ROWS: "qkv", Split.KV_ROWS: "qkv", Split.MLP_ROWS: "gate_up"}
    for name, spec in (config.parameters if trained_only else config.base_parameters).items():
        if spec.layer in layers and len(spec.shape) > 1 and (spec.trains or not trained_only):
            parameter = name if is_adapter(name) else (spec.layer, fused.get(spec.split, name))
            sizes[parameter] += box_of(spec, config, on.tp, on.tensor_rank).size
    return list(sizes.values())


class _Moment(NamedTuple):
    """What comes and goes within an iteration."""

    activations: float  # bytes
    in_transit: float  # bytes of gradient buckets that are being filled or sent
    gathered: float  # elements of the weights that ZeRO-3 holds whole


class _StageMemory:
    """One rank of a pipeline stage: what it always holds, and the moments at which it may be fullest."""

    def __init__(
        self, recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, device: str, stage: _Stage, deferred: int
    ) -> None:
        self._recipe, self._config, self._layout, self._micro = recipe, config, layout, micro
        self._device, self._stage = device, stage
        count = accumulation(recipe.batch.global_size, layout.dp, micro)
        self._schedule = StageSchedule(stage.number, layout.pp, count, deferred)
        self._is_first, self._is_last = stage.number == 0, stage.number == layout.pp - 1
        self._owners = layout.dp if recipe.parallel.zero else 1  # that share the master weights and the slots
        self._scatters = recipe.parallel.zero > 1 and layout.dp > 1
        self._table = -(-config.vocab_size // layout.tp) * config.hidden_size

    def fullest(self) -> RankMemory:
        recipe, count, width, owners = self._recipe, self._stage.weights, self._stage.on.width, self._owners
        masters = 4 if width < 4 or recipe.memory.offload else 0  # in fp32 the working weights serve
        optimizer = (4 * count.slots + masters * count.trained) / owners
        if recipe.memory.offload:  # the host has the optimiser, and a second copy of its gradients
            optimizer = 0 if self._device == "cuda" else optimizer + 4 * count.trained / owners
        summed = count.trained / owners if self._scatters else count.trained
        gradients = 8 * summed + 4 * count.trained / owners if recipe.train.exact else 4 * summed
        gathers = recipe.parallel.zero == 3 and owners > 1
        moments = (moment for turn in self._turns() for moment in self._moments(*turn))
        peak = max(moments, key=lambda each: each.activations + each.in_transit + gathers * width * each.gathered)
        weights = count.total / owners + peak.gathered if gathers else count.total
        return RankMemory(int(width * weights), int(gradients + peak.in_transit), int(optimizer), int(peak.activations))

    def _turns(self) -> set[tuple[int, int, int]]:
        """In rows: the micro-batch of a backward pass, those that wait for their weight gradients, and those ahead."""
        size, micro = self._recipe.batch.global_size, self._micro
        rows = len(even_split(size, self._layout.dp, 0))
        if self._recipe.train.exact:
            rows = min(self._schedule.micro_batches * micro, size)
        return {
            (min(micro, rows - back * micro), waiting * micro, max(min(ahead * micro, rows - (back + 1) * micro), 0))
            for back, waiting, ahead in self._schedule.fullest_turns()
        }

    def _prefetched(self, held: float) -> float:
        """Beside `held` elements, ZeRO-3 gathers the coming matrices until it has two layers' worth or more."""
        totals = itertools.accumulate(itertools.cycle(self._stage.matrices), initial=held)
        return next(total for total in totals if total >= 2 * sum(self._stage.matrices))

    def _moments(self, rows: int, rows_waiting: int, rows_ahead: int) -> Iterator[_Moment]:
        config, stage, table, on = self._config, self._stage, self._table, self._stage.on
        exact, defers = self._recipe.train.exact, self._schedule.deferred > 0
        output = table if self._is_last and config.output_trains else 0
        embedding = table if self._is_first and config.parameters[EMBEDDING].trains else 0
        tied = output if self._is_first and config.tie_word_embeddings else 0  # its bucket stays open throughout
        shared = min(stage.trained_in_layers, BUCKET_ELEMENTS[self._device]) if self._recipe.parallel.zero < 3 else 0
        bucket = max(stage.largest_trained, shared)  # small matrices share one, except at ZeRO-3
        bucket_before = min(max(stage.next_trained, shared), stage.trained_in_layers - bucket)
        # From ZeRO-2 on, and in exact mode, a bucket's whole gradient exists only from its first product until it is
        # sent. These are the bytes for each of its elements.
        filling = 4 if self._scatters or exact else 0
        sending = (8 if exact else 4) if self._scatters else 0

        def closing(size: int) -> float:
            """A bucket at its end. Exact mode turns it into whole numbers, all at once or a part at a time."""
            adds = exact and self._schedule.micro_batches > 1
            return filling * size + 8 * (
                size * exact if self._scatters else min(size, EXACT_AT_ONCE[self._device]) * adds
            )

        # From here on, bytes for each token.
        whole = on.width * config.hidden_size
        boundary = whole / (on.tp if on.sequence else 1)
        angles = 4 * config.head_dim
        logits = on.width * table / config.hidden_size + whole if output and defers else 0
        deferred = stage.deferred + logits
        kept = stage.kept + angles
        # The stage's output stays until its gradient has come back, and its input even if no layer keeps it.
        ends = boundary * ((not self._is_last) + (not self._is_first and not stage.kept))
        tokens = rows * on.seq_len
        others = stage.masks + on.seq_len * (rows_ahead * (kept + boundary) + rows_waiting * deferred)

        if defers:
            yield _Moment(others + tokens * (stage.in_layers_deferring + angles + ends + logits), 0, 0)
            # Each deferred product frees its factors, so a bucket's own are gone by the time that it closes.
            yield _Moment(others + tokens * deferred, filling * max(bucket, output), 0)
            yield _Moment(others + tokens * stage.deferred, closing(output), 0)
            left = stage.deferred * (1 - bucket / (stage.trained_in_layers or 1))
            yield _Moment(others + tokens * left, closing(bucket), 0)
        else:
            in_layers = others + tokens * (stage.in_layers + angles + ends)
            gathered = self._prefetched(0) + max(stage.matrices) / 2
            yield _Moment(in_layers, filling * (bucket + tied) + sending * bucket_before, gathered)
            # The output layer's bucket is on its way until the next one is complete, which at ZeRO-3 is one matrix.
            first = bucket
            if self._recipe.parallel.zero == 3:
                in_layers = others + tokens * (stage.until_first_gradient + angles + ends)
                first = min(bucket, stage.matrices[0])
            yield _Moment(in_layers, filling * (first + tied) + sending * (output - tied), gathered)
            left = kept * (1 - bucket / (stage.trained_in_layers or 1))  # when the first bucket is complete
            yield _Moment(
                others + tokens * (left + ends + boundary), filling * tied + closing(bucket), self._prefetched(0)
            )
        if self._is_last:
            rows_at_once = LOGIT_ROWS[self._device]
            in_loss = others + tokens * kept + logits * max(tokens - rows_at_once, 0)
            # Until then, the micro-batch before may still be sending its last bucket.
            earlier = sending * (embedding or bucket) * (self._schedule.micro_batches > 1)
            for in_softmax in (True, False):  # the output layer's bucket opens after the first chunk's softmax
                is_open = not in_softmax or tokens > rows_at_once
                in_transit = 0 if defers else max(filling * output * is_open, earlier)
                chunk = loss_activations(config, on, tokens, rows_at_once, in_softmax)
                yield _Moment(in_loss + chunk, in_transit, self._prefetched(table))
            in_final_norm = kept + 2 * boundary + norm_backward(boundary, on) + logits
            in_transit = 0 if defers else filling * output
            yield _Moment(others + tokens * in_final_norm, in_transit, self._prefetched(0))
            # The output layer arrives in one buffer with the final norm, and is copied out of it.
            yield _Moment(others + tokens * (kept + boundary), earlier, table + self._prefetched(table))
        if output and not tied and not defers:
            yield _Moment(others + tokens * (kept + 3 * boundary), closing(output), self._prefetched(table))
        if embedding:  # its rows' gradients, in fp32 too, and then the end of its bucket
            last = bucket or output - tied  # the bucket that is still being sent
            rows_gradient = boundary + whole + 4 * config.hidden_size * (on.width < 4)
            yield _Moment(others + tokens * (ends + rows_gradient), filling * embedding + sending * last, table)
            yield _Moment(others + tokens * ends, closing(embedding), 0)
        # At the start, DeepSpeed's masters stand in the gradients' place. It widens each from a 16-bit copy.
        if self._recipe.memory.offload and not self._scatters:
            yield _Moment(0, on.width * max(bucket, output, embedding) * (on.width < 4), 0)
        if exact and self._device == "cuda":  # the squares of the largest bucket, for the gradient's norm
            yield _Moment(0, 6 * max(bucket, output, embedding) / self._owners, 0)


def needed_memory(tensor_bytes: int, device: str) -> int:
    """What the device must have for tensors of this size."""
    return int(_FRAGMENTATION * tensor_bytes) + RUNTIME[device]


def surely_needed(estimated_bytes: int, device: str) -> int:
    """As `needed_memory`, if the estimate is as far too low as it may be."""
    return needed_memory(int(estimated_bytes / (1 - ESTIMATE_ERROR)), device)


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


def most_deferred(
    recipe: Recipe,
    config: ModelConfig,
    layout: Layout,
    micro: int,
    device: str,
    width: int,
    available: int,
    capability: int | None = None,
) -> int:
    """For the pipeline's schedule: as many micro-batches as shorten the bubble and fit in `available` bytes."""
    later_stages = stage_weights(config, layout.tp, layout.pp, recipe.data.seq_len)[1:]
    if recipe.parallel.schedule == "1f1b" or not any(stage.deferrable for stage in later_stages):
        return 0

    def is_too_many(count: int) -> bool:
        needed = rank_memory(recipe, config, layout, micro, device, width, count, capability).total
        return needed > _HEADROOM * available or surely_needed(needed, device) > available

    useful = min(layout.pp, accumulation(recipe.batch.global_size, layout.dp, micro))
    if not is_too_many(useful):
        return useful
    return 0 if is_too_many(1) else 1 + bisect.bisect(range(2, useful), False, key=is_too_many)
