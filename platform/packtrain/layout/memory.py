"""How much device memory the fullest rank needs, and the micro-batch size and the schedule that follow from it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from packtrain.layout.activations import loss_activations, setting_of, tile_count
from packtrain.layout.ranks import Layout, accumulation
from packtrain.layout.schedule import StageSchedule
from packtrain.layout.stages import StageRank, stage_ranks, stage_weights
from packtrain.layout.updates import units_of_a_rank, update_bytes, whole_slot_values
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.placement import even_split

BYTES_PER_VALUE = {"fp32": 4, "bf16": 2, "fp16": 2}
_HEADROOM = 0.85
_FRAGMENTATION = 1.05
ESTIMATE_ERROR = 0.05  # the most by which the estimate should differ from a trace, and by which it may be too low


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
    *,
    capability: int | None,
) -> RankMemory:
    """The fullest rank's, at its fullest moment.

    `width` is the bytes in one number of the training precision, and `deferred` the schedule's `most_deferred`.
    `capability` is the GPU's major compute capability, which decides its attention kernel. It is None for a CPU, and
    for a GPU that is not known yet, which is then taken to have flash attention.
    """
    setting = setting_of(recipe, layout, device, width, capability, tile_count(recipe, config, layout, device, micro))
    # Small matrices share a bucket, except at ZeRO-3.
    bucket_limit = setting.device.bucket_elements if recipe.parallel.zero < 3 else 0
    stages = stage_ranks(config, layout.pipeline, setting, bucket_limit)
    memories = (
        _StageMemory(recipe, config, layout, micro, stage, deferred, rows).fullest()
        for rows in _shares_of_the_batch(recipe, layout, micro)
        for stage in stages
    )
    return max(memories, key=lambda memory: memory.total)


def _shares_of_the_batch(recipe: Recipe, layout: Layout, micro: int) -> set[int]:
    """The rows of each replica that may be the fullest. In a pipeline, that may be one with a row less, since the
    most is held at the last micro-batch, which is then a full one."""
    size = recipe.batch.global_size
    if recipe.train.exact:
        return {min(accumulation(size, layout.data, micro) * micro, size)}
    most = len(even_split(size, layout.data, 0))
    return {most, size // layout.data or most} if layout.pipeline > 1 else {most}


class _Moment(NamedTuple):
    """What comes and goes within an iteration."""

    activations: float  # bytes
    in_transit: float  # bytes of gradient buckets that are being filled or sent
    gathered: float  # the weights that ZeRO-3 holds whole, as so many numbers of the training precision


class _StageMemory:
    """One rank of a pipeline stage: what it always holds, and the moments at which it may be fullest."""

    def __init__(
        self,
        recipe: Recipe,
        config: ModelConfig,
        layout: Layout,
        micro: int,
        stage: StageRank,
        deferred: int,
        rows: int,
    ) -> None:
        self._recipe = recipe
        self._config = config
        self._layout = layout
        self._micro = micro
        self._device = stage.on.device
        self._stage = stage
        self._rows = rows
        self._schedule = StageSchedule(stage.number, layout.pipeline, -(-rows // micro), deferred)
        self._is_first = stage.number == 0
        self._is_last = stage.number == layout.pipeline - 1
        self._owners = layout.holders if recipe.parallel.zero else 1  # that share the master weights and the slots
        self._scatters = recipe.parallel.zero > 1 and layout.holders > 1
        self._updated = units_of_a_rank(config, layout, recipe.data.seq_len, stage.number)  # as whole tensors
        self._table = -(-config.vocab_size // layout.tensor) * config.hidden_size

    def fullest(self) -> RankMemory:
        recipe = self._recipe
        held = self._stage.weights
        count = held.whole
        own = held.partition(self._layout) if recipe.parallel.zero else count
        width = self._stage.on.width
        masters = 4 if width < 4 or recipe.memory.offload else 0  # in fp32 the working weights serve
        optimizer = 4 * (own.slots + whole_slot_values(self._config.parameters, self._updated)) + masters * own.trained
        if recipe.memory.offload:  # the host has the optimiser, and a second copy of its gradients
            optimizer = 0 if self._device.has_own_memory else optimizer + 4 * own.trained
        summed = own.trained if self._scatters else count.trained
        gradients = 8 * summed + 4 * own.trained if recipe.train.exact else 4 * summed
        gathers = recipe.parallel.zero == 3 and self._owners > 1
        moments = [moment for turn in self._turns() for moment in self._moments(*turn)]
        moments.append(
            _Moment(
                0,
                update_bytes(self._config.parameters, self._updated, 4 if recipe.train.precision == "fp16" else width),
                0,
            )
        )
        # All of an iteration's micro-batches are on the device from its start.
        scores = 8 * self._stage.on.top_classes * self._rows * self._stage.on.own_length * self._is_last
        peak = max(moments, key=lambda each: each.activations + each.in_transit + gathers * width * each.gathered)
        weights = own.bytes(width) + width * peak.gathered if gathers else count.bytes(width)
        activations = peak.activations + scores
        return RankMemory(int(weights), int(gradients + peak.in_transit), int(optimizer), int(activations))

    def _turns(self) -> set[tuple[int, int, int]]:
        """In rows: the micro-batch of a backward pass, those that wait for their weight gradients, and those ahead."""
        rows = self._rows
        micro = self._micro
        return {
            (min(micro, rows - back * micro), waiting * micro, max(min(ahead * micro, rows - (back + 1) * micro), 0))
            for back, waiting, ahead in self._schedule.fullest_turns()
        }

    def _prefetched(self, held: float) -> float:
        """Beside `held` elements, ZeRO-3 gathers the coming matrices until it has two layers' worth or more."""
        matrices = self._stage.matrices
        width = self._stage.on.width
        budget = 2 * sum(each.elements for each in matrices) - held
        for each in itertools.cycle(matrices):
            if budget <= 0:
                break
            budget -= each.elements
            is_whole_anyway = each.is_by_expert and self._layout.expert_holders == 1
            held += 0 if is_whole_anyway else each.elements * each.width / width
        return min(held, self._stage.weights.shared(self._layout).bytes(width) / width)

    def _moments(self, rows: int, rows_waiting: int, rows_ahead: int) -> Iterator[_Moment]:
        config = self._config
        stage = self._stage
        table = self._table
        on = self._stage.on
        exact = self._recipe.train.exact
        defers = self._schedule.deferred > 0
        in_transit: float
        output = table if self._is_last and config.output_trains else 0
        embedding = table if self._is_first and config.parameters[config.embedding].trains else 0
        tied = output if self._is_first and config.tie_word_embeddings else 0  # its bucket stays open throughout
        bucket = max((each.size for each in stage.buckets), default=0)
        outside_the_bucket = 1 - bucket / (stage.trained_in_layers or 1)  # a share of the layers' matrices
        # From ZeRO-2 on, and in exact mode, a bucket's whole gradient exists only from its first product until it is
        # sent. These are the bytes for each of its elements.
        filling = 4 if self._scatters or exact else 0
        sending = (8 if exact else 4) if self._scatters else 0
        scatters_experts = self._scatters and self._layout.expert_holders > 1

        def closing(size: int, scatters: bool = self._scatters) -> float:
            """A bucket at its end. Exact mode turns it into whole numbers, all at once or a part at a time."""
            adds = exact and self._schedule.micro_batches > 1
            as_integers = size * exact if scatters else min(size, self._device.exact_at_once) * adds
            return filling * size + 8 * as_integers

        # From here on, bytes for each token.
        whole = on.width * config.hidden_size
        boundary = on.between_layers(config.hidden_size)
        angles = stage.angles
        logits = on.width * table / config.hidden_size + whole if output and defers else 0
        deferred = stage.deferred + logits
        kept = stage.kept + angles
        # The stage's output stays until its gradient has come back, and its input even if no layer keeps it.
        ends = boundary * ((not self._is_last) + (not self._is_first and (on.offloads or not stage.kept)))
        tokens = rows * on.own_length
        ahead = angles + boundary * (2 - self._is_first) if on.offloads else kept + boundary
        others = stage.masks + on.own_length * (rows_ahead * ahead + rows_waiting * deferred)
        widened = stage.widened(tokens)

        if defers:
            yield _Moment(others + widened + tokens * (stage.in_layers_deferring + angles + ends + logits), 0, 0)
            # Each deferred product frees its factors, so a bucket's own are gone by the time that it closes.
            yield _Moment(others + tokens * deferred, filling * max(bucket, output), 0)
            yield _Moment(others + tokens * stage.deferred, closing(output), 0)
            left = stage.deferred * outside_the_bucket
            yield _Moment(others + tokens * left, closing(bucket), 0)
        else:
            beside_the_layers = others + tokens * (angles + ends) + widened
            gathered = self._prefetched(0)
            in_transit = filling * tied + sending * (output - tied) * (not stage.buckets)
            yield _Moment(beside_the_layers + tokens * stage.in_layers, in_transit, gathered)
            if widened:  # ZeRO-3 gathers a table ahead of its turn, and it is far larger than a four-bit layer
                if self._is_last:
                    last_layer = sum(each.elements * each.width for each in stage.matrices) / on.width
                    with_the_table = min(last_layer, gathered) + table
                    yield _Moment(beside_the_layers + tokens * stage.in_layers, in_transit, with_the_table)
                if self._is_first and config.first_trained_layer < 0:
                    yield _Moment(beside_the_layers + tokens * stage.in_first_layers, in_transit, gathered + table)
            for each in stage.open_buckets or stage.buckets:
                sent = output - tied if each.previous is None else each.previous
                in_transit = filling * (each.size + tied) + sending * sent
                yield _Moment(beside_the_layers + tokens * each.activations, in_transit, gathered)
            left = kept * outside_the_bucket  # when the first bucket is complete
            yield _Moment(others + tokens * (left + ends + boundary), filling * tied + closing(bucket), gathered)
        for layer in stage.in_experts:
            dense = 0 if defers else filling * (tied + layer.dense_bucket)
            sent = (
                layer.sent
                if scatters_experts and layer.sent
                else output - tied
                if layer.dense_sent is None
                else layer.dense_sent
            )
            in_transit = dense + sending * sent
            in_transit += 4 * sum(layer.buckets) * (scatters_experts or exact)
            beside = others + widened + tokens * (angles + ends + logits)
            yield _Moment(
                beside + tokens * (layer.deferring if defers else layer.activations), in_transit, self._prefetched(0)
            )
            if scatters_experts or exact:
                in_transit = dense + closing(max(layer.buckets), scatters_experts)
                yield _Moment(beside + tokens * (layer.kept + boundary), in_transit, self._prefetched(0))
        if self._is_last:
            rows_at_once = self._device.logit_rows
            in_loss = others + tokens * kept + logits * max(tokens - rows_at_once, 0)
            # Until then, the micro-batch before may still be sending its last bucket.
            earlier = sending * (embedding or bucket) * (self._schedule.micro_batches > 1)
            for in_softmax in (True, False):  # the output layer's bucket opens after the first chunk's softmax
                is_open = not in_softmax or tokens > rows_at_once
                in_transit = 0 if defers else max(filling * output * is_open, earlier)
                chunk = loss_activations(config, on, tokens, in_softmax)
                yield _Moment(in_loss + chunk, in_transit, self._prefetched(table))
            in_final_norm = kept + 2 * boundary + on.in_norm_backward(boundary) / on.tiles + logits
            in_transit = 0 if defers else filling * output
            yield _Moment(others + tokens * in_final_norm, in_transit, self._prefetched(0))
        if output and not tied and not defers:
            yield _Moment(others + tokens * (kept + 3 * boundary), closing(output), self._prefetched(table))
        if embedding:  # its rows' gradients, in fp32 too, and then the end of its bucket
            last = bucket or output - tied  # the bucket that is still being sent
            rows_gradient = boundary + (whole + 4 * config.hidden_size * (on.width < 4)) / on.tiles
            yield _Moment(others + tokens * (ends + rows_gradient), filling * embedding + sending * last, table)
            yield _Moment(others + tokens * ends, closing(embedding), 0)
        # At the start, DeepSpeed's masters stand in the gradients' place. It widens each from a 16-bit copy, in turn.
        if self._recipe.memory.offload and self._owners == 1 and on.width < 4 and not exact:
            after_the_first = (4 + on.width) * embedding - 4 * stage.weights.whole.trained
            yield _Moment(0, max(after_the_first, on.width * (output - tied or bucket)), 0)
        if exact:  # the squares of the largest bucket, for the gradient's norm
            of_experts = max((max(each.buckets) for each in stage.in_experts), default=0)
            of_experts *= self._layout.expert if self._recipe.parallel.zero else 1
            largest = max(bucket, output, embedding, of_experts) / self._owners
            yield _Moment(0, self._device.exact_norm_bytes * largest, 0)


def needed_memory(tensor_bytes: int, device: str) -> int:
    """What the device must have for tensors of this size."""
    return int(_FRAGMENTATION * tensor_bytes) + DEVICES[device].runtime_bytes


def surely_needed(estimated_bytes: int, device: str) -> int:
    """As `needed_memory`, if the estimate is as far too low as it may be."""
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
    """The recipe's; for `auto`, the largest that is still faster, fits in `available` bytes and fills a pipeline."""
    rows = len(even_split(recipe.batch.global_size, layout.data, 0))
    if recipe.micro_size != "auto":
        return min(recipe.micro_size, recipe.batch.global_size if recipe.train.exact else rows)
    if recipe.train.exact:  # it holds at every replica count: each must get work at the most, and it fit at the fewest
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
    while size > 1 and rank_memory(recipe, config, layout, size, device, width, capability=capability).total > room:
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
    *,
    capability: int | None,
) -> int:
    """For the pipeline's schedule: as many micro-batches as shorten the bubble and fit in `available` bytes."""
    later_stages = stage_weights(config, layout, recipe.data.seq_len)[1:]
    if recipe.parallel.schedule == "1f1b" or not any(stage.deferrable for stage in later_stages):
        return 0
    if tile_count(recipe, config, layout, device, micro) > 1:  # the factors of all tiles would have to wait
        return 0

    def is_too_many(count: int) -> bool:
        needed = rank_memory(recipe, config, layout, micro, device, width, count, capability=capability).total
        return needed > _HEADROOM * available or surely_needed(needed, device) > available

    useful = min(layout.pipeline, accumulation(recipe.batch.global_size, layout.data, micro))
    if not is_too_many(useful):
        return useful
    return 0 if is_too_many(1) else 1 + bisect.bisect(range(2, useful), False, key=is_too_many)
