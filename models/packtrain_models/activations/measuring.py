"""Measuring a model's blocks, in the same way for every family. Of the blocks that are alike, only one is run."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import nn

from packtrain_models.activations.attention import AttentionStandIn
from packtrain_models.activations.counter import MemoryCounter
from packtrain_models.activations.profile import (
    BackwardStep,
    BlockProfile,
    Bytes,
    ModelProfile,
    Peaks,
    TrainedParameter,
    peaks_of,
)
from packtrain_models.activations.recording import BlockCall, PassRecorder, trained_parameters
from packtrain_models.activations.stand_ins import (
    RECURRENT_KERNELS,
    SilentExpertGroup,
    SilentFixedOrderGroup,
    SilentTensorGroup,
    without_dequantizing_kernels,
)
from packtrain_models.architecture import MemorySetting
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.fast_paths import FastPath
from packtrain_models.layers.dropout import with_dropout_keys
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.model import ModelShard, StagePart
from packtrain_models.registry import build_model

_MOST_TOKENS = 8192  # a longer sample needs as much for each token, apart from attention, which is modelled
_NEEDS_VALUES = (RuntimeError, NotImplementedError, LookupError, ValueError)


@functools.lru_cache(maxsize=1024)
def profile_of(config: ModelConfig, setting: MemorySetting, defers: bool = False) -> ModelProfile:
    """Return what each block needs on one rank. With `defers`, the weights' gradients are put off as in a pipeline."""
    every_layer = range(config.num_hidden_layers)
    # A block may need what one like an earlier block has left for it, as where layers share their keys.
    for stands_for in dict.fromkeys((_first_of_its_kind(config), tuple(every_layer))):
        with contextlib.suppress(*_NEEDS_VALUES if config.implementation != "native" else ()):
            return _measure(config, setting, defers, stands_for)
    return _assumed_profile(config, setting)


@functools.lru_cache(maxsize=64)
def _first_of_its_kind(config: ModelConfig) -> tuple[int, ...]:
    """Return, for each layer, the number of the first layer that needs the same memory."""
    tensors: list[list[Hashable]] = [[] for _ in config.architecture.layers]
    for name, spec in config.parameters.items():
        if isinstance(spec.layer, int):
            tensors[spec.layer].append((re.sub(r"\d+", "", name), spec.shape, spec.treatment))
    first: dict[Hashable, int] = {}
    return tuple(
        first.setdefault((*tensors[number], *layer.attention, number > config.first_trained_layer), number)
        for number, layer in enumerate(config.architecture.layers)
    )


def _build(
    config: ModelConfig,
    setting: MemorySetting,
    layers: Sequence[int],
    counter: MemoryCounter,
    attention: AttentionStandIn,
) -> ModelShard:
    make_group = (
        functools.partial(SilentFixedOrderGroup, leaves=setting.leaves) if setting.leaves else SilentTensorGroup
    )
    execution = Execution(
        tensor_group=make_group(setting.tensor.rank, setting.tensor.ranks, sequence=setting.sequence),
        kernels=Kernels(lambda kernel: functools.partial(counter.run_fused, kernel.function))
        if setting.fused
        else Kernels(),
        dtype=torch.float32 if setting.width == 4 else torch.bfloat16,
        recompute="none" if setting.tiles > 1 else setting.recompute,
        expert_group=SilentExpertGroup(setting.expert.rank, setting.expert.ranks),
        # One product for each expert needs the experts' counts, and has the temporaries of torch's grouped product.
        fast_paths=setting.fast_paths or frozenset({FastPath.TORCH_GROUPED}),
        attention=attention,
        recurrent_kernels=RECURRENT_KERNELS,
    )
    text_model = without_dequantizing_kernels(config)
    text_model = replace(text_model, vision=None) if config.vision else text_model
    with torch.device("meta"):
        return build_model(text_model, execution, StagePart(layers, has_output=False))


def _sample(config: ModelConfig, setting: MemorySetting, shard: ModelShard) -> TokenBatch:
    """Return one sample, of a length that no parameter has, so that no activation is taken for a gradient."""
    tokens = min(setting.local_length, shard.most_tokens_to_measure or _MOST_TOKENS)
    leaves = setting.leaves or setting.tensor.ranks
    multiple = 2 * leaves
    tokens += -tokens % multiple
    sizes = {size for parameter in shard.parameters() for size in parameter.shape}
    while sizes & {tokens, tokens // 2, tokens // setting.tensor.ranks, tokens // leaves}:
        tokens += multiple
    return _batch_without_values(tokens, bool(config.lora_dropout))


@functools.lru_cache(maxsize=64)
def _batch_without_values(tokens: int, has_dropout: bool) -> TokenBatch:
    ids = torch.zeros(1, tokens, dtype=torch.int64)
    batch = build_batch(ids, ids, torch.arange(tokens)[None])
    batch = with_dropout_keys(batch, 0, 0) if has_dropout else batch
    return batch.map(lambda values: values.to("meta"))


def _measure(config: ModelConfig, setting: MemorySetting, defers: bool, stands_for: Sequence[int]) -> ModelProfile:
    layers = sorted(set(stands_for))
    counter = MemoryCounter()
    attention = AttentionStandIn(setting)
    shard = _build(config, setting, layers, counter, attention)
    batch = _sample(config, setting, shard)
    counter.tokens = len(batch.tokens)
    counter.know_parameters(shard.parameters())
    recorder = PassRecorder(shard.layer_modules(), counter, attention)
    deferring = shard.execution.deferral.collecting() if defers else contextlib.nullcontext()
    with torch.enable_grad(), counter, deferring:
        hidden = shard.hidden_states(batch)
        recorder.end_forward()
        in_blocks = sum(call.kept.per_token for call in recorder.calls)
        shared = recorder.calls[0].others
        after_the_blocks = (counter.live - shared).per_token - in_blocks - hidden.nbytes / counter.tokens
        if hidden.requires_grad:
            (hidden * 1).backward(torch.empty_like(hidden))  # the product gives the last block a gradient to free
        recorder.end_backward()
    blocks = {}
    for number, block in zip(layers, shard.layer_modules(), strict=True):
        calls = [call for call in recorder.calls if call.block is block]
        blocks[number] = _in_tiles(calls[0], setting) if setting.tiles > 1 else _of_calls(block, calls)
    shared = Bytes(shared.per_token / setting.tiles, shared.fixed + attention.mask_bytes)
    # The loss's own estimate has the final norm's input.
    after_the_blocks = max(after_the_blocks - setting.between_layers(config.hidden_size), 0)
    return ModelProfile([blocks[number] for number in stands_for], shared, after_the_blocks)


def _parameters(block: nn.Module) -> list[TrainedParameter]:
    return [TrainedParameter(sharding_of(each).kind, each.numel()) for each in trained_parameters(block)]


def _of_calls(block: nn.Module, calls: Sequence[BlockCall]) -> BlockProfile:
    """Some models pass through a block several times, and keep something of each pass."""
    *earlier, last = calls
    before = Bytes(sum(call.kept.per_token for call in earlier))
    backward = [step._replace(peaks=[peak + before for peak in step.peaks]) for step in last.backward]
    forward = [peak + before for peak in last.forward]
    return BlockProfile(_parameters(block), (before + last.kept).per_token, forward, backward, last.deferred)


def _as_one_step(block: nn.Module, kept: float, forward: Peaks, backward: Peaks, left: Bytes) -> BlockProfile:
    """Return the profile of a block in which no gradient is complete before the whole backward pass is."""
    parameters = _parameters(block)
    every_one = range(len(parameters))
    return BlockProfile(parameters, kept, forward, [BackwardStep(every_one, backward, left, every_one)])


def _in_tiles(call: BlockCall, setting: MemorySetting) -> BlockProfile:
    """Such a block has its input, its output or that one's gradient, all keys, and one tile's activations."""
    residual = call.input_bytes.per_token

    def beside(all_tiles: float, peaks: Peaks) -> Peaks:
        return peaks_of(Bytes(all_tiles + (peak.per_token - residual) / setting.tiles, peak.fixed) for peak in peaks)

    forward = beside(2 * residual + call.key_bytes, call.forward)
    if not call.backward:
        return BlockProfile([], 0, forward, [])
    in_a_tile = [*call.forward, *(peak for step in call.backward for peak in step.peaks)]
    backward = beside(2 * residual + call.key_bytes * (1 + 4 / setting.width), in_a_tile)  # with the keys' gradients
    return _as_one_step(call.block, residual, forward, backward, call.input_bytes)


def _assumed_profile(config: ModelConfig, setting: MemorySetting) -> ModelProfile:
    """Where a pass needs values, as one that picks each expert's tokens does, a block keeps two of each output."""
    shard = _build(config, setting, range(config.num_hidden_layers), MemoryCounter(), AttentionStandIn(setting))
    residual = setting.between_layers(config.hidden_size)
    blocks = []
    for block in shard.layer_modules():
        specs = [sharding_of(parameter).spec for parameter in block.parameters()]
        outputs = sum(math.prod(spec.shape[:-1]) * spec.used_share for spec in specs if len(spec.shape) > 1)
        made = 2 * setting.width * outputs + 4 * residual
        gradient = setting.width * max((spec.size for spec in specs if spec.trains), default=0)
        kept = residual if setting.recompute == "full" else made
        blocks.append(
            _as_one_step(block, kept, [Bytes(made + residual)], [Bytes(1.5 * made, gradient)], Bytes(residual))
        )
    return ModelProfile(blocks, Bytes())
