"""A Transformers model's activations, counted in a pass through the real layers on tensors without values."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtrain_models.architecture import LayerActivations, Setting
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import ModelConfig
from packtrain_models.devices.fast_paths import FastPath
from packtrain_models.devices.grouped import empty_grouped_product
from packtrain_models.devices.segments import Scores
from packtrain_models.devices.sizes import AttentionKernel
from packtrain_models.from_transformers.architecture import TransformersModel
from packtrain_models.from_transformers.shard import shard_builder
from packtrain_models.from_transformers.skeleton import quietly
from packtrain_models.layers.dispatch import AssumedExpertGroup
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import set_main_grad
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.model import StagePart
from packtrain_models.parts.context import in_parts_of_the_keys

_RECURRENT_TOKENS = 256  # their layers loop over the tokens, and keep as much for each
# Where the pass needs values, as one that picks each expert's tokens does: what a block keeps for each of its columns.
_KEPT_FOR_A_COLUMN = 2


class _Counter(TorchDispatchMode):
    """The bytes that are alive. A tensor with the elements of one of the `weights` is taken for its gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: set[tuple[int, ...]] = set()
        self._is_in_a_kernel = False
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._layouts: dict[Any, Any] = {}
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        if func.is_view or func._schema.is_mutable or func is torch.ops.aten._unsafe_view.default:
            return func(*args, **kwargs)
        key = func, str(_outline(args)), str(_outline(list(kwargs.items())))
        if key in self._layouts:  # the layers repeat, and working out a shape is slow
            shape, stride, dtype = self._layouts[key]
            result = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        else:
            is_grouped = func is torch.ops.aten._grouped_mm.default
            result = (empty_grouped_product if is_grouped else func)(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_meta:
                self._layouts[key] = result.shape, result.stride(), result.dtype
        return result if self._is_in_a_kernel else self._counted(result)

    def run_fused(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A compiled kernel keeps its temporaries in registers, and writes its results to new tensors."""
        self._is_in_a_kernel = True
        try:
            result = function(*arguments)
        finally:
            self._is_in_a_kernel = False
        return self._counted(result)

    def _counted(self, result: Any) -> Any:
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and each.is_meta and tuple(sorted(each.shape)) not in self.weights:
                self._count(each.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size

    def mark(self) -> tuple[int, int]:
        """What is alive now, and the most since the last mark."""
        result = self.live, self.peak
        self.peak = self.live
        return result


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return [_outline(each) for each in value] if isinstance(value, list | tuple) else value


class _Attention(torch.autograd.Function):
    """It keeps and makes what the device's kernel does."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, on: Setting, scores: Scores, has_sinks: bool) -> Tensor:
        window = scores.window
        kernel = on.device.attention_kernel(q.shape[-1], on.width, on.seq_len, on.capability)
        ctx.shapes = q.shape, k.shape, v.shape
        ctx.further = 0
        is_plain = not kernel.takes_packed_documents
        needs_parts = scores.cap or has_sinks or on.device.is_too_long_for_a_mask(on.seq_len, window)
        if on.context > 1 or (is_plain and needs_parts):
            sizes = q[0].nbytes, k[0].nbytes + v[0].nbytes
            forward, backward = in_parts_of_the_keys(on, *sizes, q.shape[1], window, kernel)
            ctx.further = int(len(q) * max(backward - sum(sizes), 0))
            q.new_empty(int(len(q) * forward), dtype=torch.uint8)
            kernel = AttentionKernel(takes_packed_documents=True, repeats_kv_heads=False, kept_for_each_head=4)
        if scores.cap and not is_plain:  # its backward pass has the output again, and that output's own gradient
            ctx.further += 2 * q.nbytes
        out = q.new_empty(q.shape)
        kept = [q.new_empty(*q.shape[:2], math.ceil(kernel.kept_for_each_head), dtype=torch.uint8), q, out]
        kept += [q.new_empty(q.shape) for _ in "kv"] if kernel.repeats_kv_heads else [k, v]
        ctx.save_for_backward(*kept)
        return out if kernel.takes_packed_documents else out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [grad.new_empty(shape) for shape in ctx.shapes]
        grad.new_empty(ctx.further, dtype=torch.uint8)
        return *gradients, None, None, None


def measured_activations(model: TransformersModel, config: ModelConfig, on: Setting) -> list[LayerActivations]:
    whole = on.between_layers(config.hidden_size)
    config = config.without_quantization()  # a widened matrix is no activation, and is counted apart
    try:
        measured = _measure(config, replace(on, recompute="none") if on.recompute == "full" else on)
    except (RuntimeError, NotImplementedError, IndexError, ValueError):
        kept = [on.width * _KEPT_FOR_A_COLUMN * block.columns + 4 * whole for block in model.layers]
        measured = [(each, each + whole, 1.5 * each) for each in kept]
    # Autograd makes the gradient of a tensor that is in none of Packtrain's layers whole, before it is summed.
    own = {f"{name}.weight" for name in model.projections}
    sizes = (
        spec.size
        for name, spec in config.parameters.items()
        if spec.trains
        and isinstance(spec.layer, int)
        and name in model.table
        and name not in own
        and not spec.is_by_expert
    )
    gradient = on.width * max(sizes, default=0)
    return [
        LayerActivations(
            kept=min(whole, kept) if on.recompute == "full" else kept,
            forward=forward,
            backward=backward,
            until_first_gradient=backward,
            deferred=0,
            backward_deferring=backward,
            mask=gradient,
        )
        for kept, forward, backward in measured
    ]


@functools.lru_cache(maxsize=64)
def _measure(config: ModelConfig, on: Setting) -> list[tuple[float, float, float]]:
    """For each block and token: what it keeps, and the most that it has in its forward and in its backward pass."""
    assert isinstance(config.architecture, TransformersModel)
    way = config.architecture.way
    has_loops = way.apart or way.recurrent or not any(layer.attention for layer in config.architecture.layers)
    tokens = min(on.seq_len, _RECURRENT_TOKENS) if has_loops else on.own_length
    tokens += 1 - tokens % 2  # odd, so that no activation has a weight's shape
    builder = shard_builder(config)
    counter = _Counter()
    execution = Execution(
        kernels=Kernels(lambda kernel: functools.partial(counter.run_fused, kernel.function))
        if on.fused
        else Kernels(),
        # Recurrent layers are counted in Transformers' own code, which keeps more than flash-linear-attention does.
        # One product for each expert needs the experts' counts, and has the temporaries of torch's grouped product.
        fast_paths=on.fast_paths - {FastPath.FLA} or frozenset({FastPath.TORCH_GROUPED}),
        dtype=torch.float32 if on.width == 4 else torch.bfloat16,
        recompute=on.recompute,
        expert_group=AssumedExpertGroup(on.expert.rank, on.expert.ranks),
        attention=lambda q, k, v, scores, has_sinks: _Attention.apply(q, k, v, on, scores, has_sinks),
    )
    with torch.device("meta"):
        shard = builder(execution, StagePart(range(config.num_hidden_layers)))
    for parameter in shard.parameters():
        set_main_grad(parameter, functools.partial(lambda buffer: (buffer, False), torch.empty_like(parameter)))
    zeros = torch.zeros(1, tokens, dtype=torch.int64)
    batch = build_batch(zeros, zeros, torch.arange(tokens)[None]).map(lambda each: each.to("meta"))

    counter.weights = {tuple(sorted(each.shape)) for each in shard.parameters()}
    ends: list[tuple[int, int]] = []  # at each block's end in the forward pass
    backward_peaks: list[int] = []  # before each block's backward pass begins, from the last block on

    def after_a_block(_: Any, __: Any, result: Any) -> None:
        ends.append(counter.mark())
        if (hidden := tree_leaves(result)[0]).requires_grad:
            hidden.register_hook(lambda _: backward_peaks.append(counter.mark()[1]))

    for block in dict.fromkeys(shard.blocks_used_whole()):
        block.register_forward_hook(after_a_block)
    with quietly(), torch.enable_grad(), counter:
        hidden = shard.hidden_states(batch)
        after_the_norm = counter.mark()[0]
        if hidden.requires_grad:
            hidden.backward(torch.empty_like(hidden))
        backward_peaks.append(counter.mark()[1])
    return _by_block(ends, after_the_norm, backward_peaks[1:], config, on, tokens)


def _by_block(
    ends: list[tuple[int, int]],
    at_the_end: int,
    backward_peaks: list[int],
    config: ModelConfig,
    on: Setting,
    tokens: int,
) -> list[tuple[float, float, float]]:
    """What lies before the blocks counts with the first, and the final norm with the last."""
    whole = on.between_layers(config.hidden_size)
    # A block's output counts as the next one's input. The loss counts the final norm's input and output itself.
    held = [0, *(live / tokens - whole for live, _ in ends[:-1]), at_the_end / tokens - 2 * whole]
    backward = [0] * (len(ends) - len(backward_peaks)) + backward_peaks[::-1]
    calls = [
        (max(held[n + 1] - held[n], 0), peak / tokens - held[n], max(backward[n] / tokens - whole - held[n], 0))
        for n, (_, peak) in enumerate(ends)
    ]
    blocks = config.num_hidden_layers  # a model may pass through them several times
    return [
        (sum(each[0] for each in own), *(max((each[part] for each in own), default=0) for part in (1, 2)))  # type: ignore[misc]
        for own in (calls[number::blocks] for number in range(blocks))
    ]
