"""The memory of one rank of a pipeline stage: what it always holds, and the moments at which it may be fullest."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from packtrain.layout.activations import loss_activations, measured_profile
from packtrain.layout.backward_pass import BlocksMemory, BucketCosts, walk_through
from packtrain.layout.ranks import Layout
from packtrain.layout.schedule import StageSchedule
from packtrain.layout.stages import StageRank, bytes_of_matrices
from packtrain.layout.updates import units_of_a_rank, update_bytes, whole_slot_values
from packtrain.recipe.recipe import Recipe
from packtrain_models.architecture import MemorySetting
from packtrain_models.config import ModelConfig
from packtrain_models.placement import DENSE_HOLDERS, EXPERT_HOLDERS, AxisPosition

# What lasts is counted exactly. What comes and goes within an iteration is only modelled, so it gets this share more.
_MARGIN = 0.015


@dataclass(frozen=True)
class RankMemory:
    """A rank's device memory at its fullest moment, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


class _Moment(NamedTuple):
    """The bytes that come and go within an iteration."""

    activations: float
    buckets: float = 0  # of the gradients that are being filled or sent
    gathered: float = 0  # of the weights that ZeRO-3 holds whole


class _Turn(NamedTuple):
    """One backward pass in the pipeline's schedule, with the tokens of the micro-batches that exist beside it."""

    tokens: int
    tokens_waiting: int  # for their weights' gradients
    tokens_ahead: int  # that have had only their forward pass


@functools.lru_cache(maxsize=4096)
def _blocks_memory(
    config: ModelConfig, setting: MemorySetting, layers: range, costs: BucketCosts, sent: int, defers: bool
) -> BlocksMemory:
    blocks = measured_profile(config, setting, defers).blocks[layers.start : layers.stop]
    return walk_through(blocks, costs, sent, setting.offloads, defers)


@functools.lru_cache(maxsize=64)
def _outside_the_blocks(config: ModelConfig) -> int:
    """Return the elements of the tensors before and after the blocks, such as positions', but not the vocabulary's."""
    ends = {name: spec.size for name, spec in config.parameters.items() if not isinstance(spec.layer, int)}
    return sum(size for name, size in ends.items() if name not in config.vocabulary_tables)


@functools.lru_cache(maxsize=256)
def _trained_before_the_blocks(config: ModelConfig, tensor: AxisPosition) -> int:
    specs = (spec for spec in config.parameters.values() if spec.layer == "input" and spec.trains)
    return sum(spec.size_at({"tensor": tensor}) for spec in specs)


class StageMemory:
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
        """`rows` is the replica's share of the global batch, and `deferred` the schedule's `most_deferred`."""
        self._recipe = recipe
        self._config = config
        self._layout = layout
        self._micro = micro
        self._stage = stage
        self._rows = rows
        self._setting = setting = stage.setting
        self._schedule = StageSchedule(stage.number, layout.pipeline, -(-rows // micro), deferred)
        self._defers = self._schedule.deferred > 0
        self._is_first = stage.number == 0
        self._is_last = stage.number == layout.pipeline - 1
        zero = recipe.parallel.zero
        self._holders = {DENSE_HOLDERS: layout.holders, EXPERT_HOLDERS: layout.expert_holders}
        self._gathers = zero == 3 and layout.holders > 1
        self._costs = BucketCosts(
            limit=setting.device.bucket_elements if zero < 3 else 0,  # ZeRO-3 cuts each parameter by itself
            scattered=frozenset(axes for axes, ranks in self._holders.items() if zero > 1 and ranks > 1),
            exact=recipe.train.exact,
            converted_at_once=setting.device.exact_at_once * (self._schedule.micro_batches > 1),
            in_terms=frozenset(self._holders if setting.tiles > 1 else [EXPERT_HOLDERS] * (layout.expert > 1)),
        )
        # The elements of the rank's part of a table over the vocabulary, and of what trains at the model's two ends.
        self._table = -(-config.vocab_size // layout.tensor) * config.hidden_size
        self._output = self._table if self._is_last and config.output_trains else 0
        self._embedding = _trained_before_the_blocks(config, setting.tensor) if self._is_first else 0
        self._tied = self._output if self._is_first and config.tie_word_embeddings else 0  # its bucket stays open
        sent = 0 if self._defers else self._costs.sending((self._output - self._tied) // setting.leaves_per_rank)
        self._profile = measured_profile(config, setting, self._defers)
        self._blocks = _blocks_memory(config, setting, stage.layers, self._costs, sent, self._defers)
        self._residual = setting.between_layers(config.hidden_size)
        self._gathered_table = self._table * setting.width * self._gathers
        self._other_ends = _outside_the_blocks(config) * setting.width * self._gathers
        # While the output layer's gradient waits, so do each token's logits and its hidden state.
        logits = setting.width * (self._table / config.hidden_size + config.hidden_size)
        self._waiting_logits = logits if self._output and self._defers else 0

    def fullest(self) -> RankMemory:
        recipe = self._recipe
        setting = self._setting
        held = self._stage.weights.whole
        partition = self._stage.weights.partition(self._layout) if recipe.parallel.zero else held
        units = units_of_a_rank(self._config, self._layout, recipe.data.seq_len, self._stage.number)
        masters = 4 if setting.width < 4 or recipe.memory.offload else 0  # in fp32 the working weights serve
        slots = partition.slots + whole_slot_values(self._config.parameters, units)
        optimizer = 4 * slots + masters * partition.trained
        if recipe.memory.offload:  # the host has the optimiser, and a second copy of its gradients
            optimizer = 0 if setting.device.has_own_memory else optimizer + 4 * partition.trained
        summed = partition.trained if self._costs.scattered else held.trained
        gradients = 8 * summed + 4 * partition.trained if recipe.train.exact else 4 * summed

        update_width = 4 if recipe.train.precision == "fp16" else setting.width
        moments = [_Moment(0, update_bytes(self._config.parameters, units, update_width)), *self._outside_the_passes()]
        for turn in self._turns():
            others = self._of_other_micro_batches(turn)
            in_turn = *self._in_the_blocks(turn), *self._in_the_loss(turn), *self._in_the_embeddings(turn)
            moments += [_Moment(activations + others, *rest) for activations, *rest in in_turn]
            if self._config.vision:
                moments.append(_Moment(max(others, self._in_the_tower(turn.tokens)), 0, self._other_ends))
        peak = max(moments, key=sum)
        # All of an iteration's micro-batches are on the device from its start, with another model's scores.
        scores = 8 * setting.top_classes * self._rows * setting.local_length * self._is_last
        weights = (partition if self._gathers else held).bytes(setting.width) + peak.gathered
        activations = peak.activations + scores + _MARGIN * sum(peak)
        return RankMemory(int(weights), int(gradients + peak.buckets), int(optimizer), int(activations))

    def _turns(self) -> set[_Turn]:
        rows = self._rows
        micro = self._micro
        in_rows = (
            (min(micro, rows - back * micro), waiting * micro, max(min(ahead * micro, rows - (back + 1) * micro), 0))
            for back, waiting, ahead in self._schedule.fullest_turns()
        )
        return {_Turn(*(count * self._setting.local_length for count in counts)) for counts in in_rows}

    def _of_other_micro_batches(self, turn: _Turn) -> float:
        shared = self._profile.shared
        kept = self._residual * (1 - self._is_first) if self._setting.offloads else self._blocks.kept
        waiting = self._blocks.deferred + self._waiting_logits
        ahead = shared.per_token + kept + self._residual
        vision = self._config.vision
        tower_keeps = vision and vision.trains == "all" and self._setting.recompute != "full"
        of_the_tower = self._in_the_tower(turn.tokens + turn.tokens_ahead) if tower_keeps else 0
        return shared.fixed + turn.tokens_ahead * ahead + turn.tokens_waiting * waiting + of_the_tower

    def _in_the_tower(self, tokens: int) -> float:
        """Return the most bytes that a vision tower has in use for this many tokens, if all of them are of images."""
        vision = self._config.vision
        if not (vision and self._is_first):
            return 0
        setting = self._setting
        return setting.width * vision.activation_values(tokens * setting.context)

    @property
    def _at_the_ends(self) -> float:
        """For each token: the stage's output until its gradient comes back, and its input even if no block keeps it."""
        is_input_apart = not self._is_first and (self._setting.offloads or not self._blocks.kept)
        is_being_offloaded = self._setting.offloads and self._layout.pipeline > 1  # an input of the last forward pass
        return self._residual * ((not self._is_last) + is_input_apart + is_being_offloaded)

    @property
    def _sent_by_the_pass_before(self) -> int:
        """The bytes of the last micro-batch's final bucket, which travels during the next forward pass."""
        return self._costs.sending(self._embedding // self._setting.leaves_per_rank) or self._blocks.last_sent

    def _prefetched(self, held: float = 0) -> float:
        """Return the bytes that ZeRO-3 gathers: `held` elements, and then matrices until it has two layers' worth."""
        if not self._gathers:
            return 0
        matrices = self._stage.matrices
        budget = 2 * sum(matrix.elements for matrix in matrices) - held
        gathered = held * self._setting.width + self._other_ends
        for matrix in itertools.cycle(matrices):
            if budget <= 0:
                break
            budget -= matrix.elements
            gathered += matrix.elements * matrix.width * (self._holders[matrix.holder_axes] > 1)
        return min(gathered, self._stage.weights.shared(self._layout).bytes(self._setting.width))

    def _output_bucket(self, size: int, tokens: int) -> int:
        """Return the bytes of the output layer's bucket with this many tokens' gradients. Each chunk is a term."""
        return self._costs.filling(size, in_terms=tokens > self._setting.device.logit_rows)

    def _closing_a_table(self, size: int) -> int:
        """Return the bytes at the end of a table's gradient. Each leaf has a bucket, and one is closed at a time."""
        of_a_leaf = size // self._setting.leaves_per_rank
        return self._costs.filling(size - of_a_leaf) + self._costs.closing(of_a_leaf)

    def _in_the_blocks(self, turn: _Turn) -> Iterator[_Moment]:
        blocks = self._blocks
        costs = self._costs
        beside = turn.tokens * (self._profile.shared.per_token + self._at_the_ends + self._waiting_logits)
        gathered = self._prefetched()
        # ZeRO-3 gathers a table ahead of its turn. One with more elements than a layer leaves room for only one layer.
        table = self._gathered_table
        layer = bytes_of_matrices(self._stage.matrices)
        is_small = self._table < sum(matrix.elements for matrix in self._stage.matrices)
        with_the_output = table + (gathered if is_small else min(layer, gathered))
        anywhere = max(gathered, with_the_output) if self._config.quantization else gathered
        tied = self._output_bucket(self._tied, turn.tokens)
        for activations, buckets in blocks.moments:
            yield _Moment(beside + activations.at(turn.tokens), buckets + tied, anywhere)
        if self._gathers:
            for activations, _ in blocks.last_forward:
                yield _Moment(beside + activations.at(turn.tokens), self._sent_by_the_pass_before, with_the_output)
            for activations, buckets in blocks.last_backward if self._config.first_trained_layer < 0 else ():
                yield _Moment(beside + activations.at(turn.tokens), buckets + tied, gathered + table)
        if self._defers:  # each deferred product frees its factors, and the output layer's comes first
            in_blocks = turn.tokens * blocks.deferred
            yield _Moment(in_blocks + turn.tokens * self._waiting_logits, costs.filling(self._output))
            yield _Moment(in_blocks, costs.closing(max(self._output, blocks.largest_deferred_bucket)))

    def _in_the_loss(self, turn: _Turn) -> Iterator[_Moment]:
        if not self._is_last:
            return
        setting = self._setting
        tokens = turn.tokens
        kept = tokens * (self._blocks.kept + self._profile.shared.per_token + self._profile.after_the_blocks)
        output = 0 if self._defers else self._output
        chunk = setting.device.logit_rows
        filling = self._output_bucket(output, tokens)
        with_the_table = self._prefetched(self._table)
        for in_softmax in (True, False):  # the output layer's bucket opens after the first chunk's softmax
            in_loss = loss_activations(self._config, setting, tokens, in_softmax)
            with_gradients = tokens - chunk * in_softmax
            buckets = max(
                self._output_bucket(output, with_gradients) * (with_gradients > 0), self._sent_by_the_pass_before
            )
            of_earlier_chunks = self._waiting_logits * max(tokens - chunk, 0)
            yield _Moment(kept + of_earlier_chunks + in_loss, buckets, with_the_table)
        in_the_norm = 2 * self._residual + setting.in_norm_backward(self._residual) / setting.tiles
        yield _Moment(kept + tokens * (in_the_norm + self._waiting_logits), filling, self._prefetched())
        if output and not self._tied:
            yield _Moment(kept + tokens * 3 * self._residual, self._closing_a_table(output), with_the_table)

    def _in_the_embeddings(self, turn: _Turn) -> Iterator[_Moment]:
        if not self._embedding:
            return
        setting = self._setting
        ends = turn.tokens * self._at_the_ends
        # The gradients of the rows that were looked up exist in the training precision and in fp32.
        rows = self._residual + self._config.hidden_size * (setting.width + 4 * (setting.width < 4)) / setting.tiles
        buckets = self._costs.filling(self._embedding, in_terms=bool(self._tied)) + self._blocks.last_sent
        yield _Moment(ends + turn.tokens * rows, buckets, self._gathered_table + self._other_ends)
        yield _Moment(ends, self._closing_a_table(self._embedding))

    def _outside_the_passes(self) -> Iterator[_Moment]:
        recipe = self._recipe
        setting = self._setting
        owners = self._holders if recipe.parallel.zero else dict.fromkeys(self._holders, 1)
        buckets = self._blocks.buckets
        # At the start, DeepSpeed's masters stand in the gradients' place. It widens each from a 16-bit copy, in turn.
        if recipe.memory.offload and owners[DENSE_HOLDERS] == 1 and setting.width < 4 and not recipe.train.exact:
            after_the_first = (4 + setting.width) * self._embedding - 4 * self._stage.weights.whole.trained
            last = self._output - self._tied or max((size for size, _ in buckets), default=0)
            yield _Moment(0, max(after_the_first, setting.width * last))
        if recipe.parallel.zero == 3:  # at the start, each parameter is made whole before it is cut
            sizes = (matrix.elements * matrix.width for matrix in self._stage.matrices)
            yield _Moment(
                0, 0, max((*sizes, setting.width * self._table, setting.width * _outside_the_blocks(self._config)))
            )
        if recipe.train.exact:  # the squares of a chunk of the rank's part of a bucket, for the gradient's norm
            tables = max(self._output, self._embedding), DENSE_HOLDERS
            largest = max(size / owners[holders] for size, holders in (*buckets, tables))
            yield _Moment(0, (4 + 8) * min(largest, setting.device.exact_at_once))  # in fp32, and as digits


def scoring_bytes(config: ModelConfig, stage: StageRank, tokens: int, is_last: bool) -> float:
    """Return the most that a rank of a frozen model holds during a forward pass."""
    profile = measured_profile(config, stage.setting)
    in_blocks = max((peak.at(tokens) for layer in stage.layers for peak in profile.blocks[layer].forward), default=0)
    in_loss = loss_activations(config, stage.setting, tokens, True) if is_last else 0
    return stage.weights.whole.bytes(stage.setting.width) + profile.shared.at(tokens) + max(in_blocks, in_loss)
