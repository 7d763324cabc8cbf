"""Following one forward and one backward pass through a model's blocks, and noting what is alive at each point."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from packtrain_models.activations.attention import AttentionStandIn
from packtrain_models.activations.counter import MemoryCounter
from packtrain_models.activations.profile import BackwardStep, Bytes, Peaks
from packtrain_models.layers.gradient_buffers import set_main_grad


@dataclass
class BlockCall:
    """One call of a block. Its amounts are as in a `BlockProfile`."""

    block: nn.Module
    input_storage: Callable[[], object]  # a weak reference, which shows whether the block has kept its input
    input_bytes: Bytes
    others: Bytes  # what is alive beside this block's own tensors, in the pass that is under way
    kept: Bytes = field(default_factory=Bytes)
    forward: Peaks = ()
    backward: list[BackwardStep] = field(default_factory=list)
    deferred: float = 0
    key_bytes: int = 0


class PassRecorder:
    """Make it before the forward pass, and call `end_forward` and `end_backward` after each pass."""

    def __init__(self, blocks: Sequence[nn.Module], counter: MemoryCounter, attention: AttentionStandIn) -> None:
        self.calls: list[BlockCall] = []
        self._counter = counter
        self._attention = attention
        self._in_backward = False  # a block is then called only to be recomputed
        self._current: BlockCall | None = None  # whose backward pass is under way
        self._begun: list[int] = []
        for block in dict.fromkeys(blocks):
            block.register_forward_pre_hook(self._before_a_block, with_kwargs=True)
            block.register_forward_hook(self._after_a_block)
            for index, parameter in enumerate(trained_parameters(block)):
                set_main_grad(parameter, functools.partial(self._main_grad, index, torch.empty_like(parameter)))
                parameter.register_hook(functools.partial(self._after_last_use, index))
                parameter.register_post_accumulate_grad_hook(_drop_gradient)

    def _bytes_of(self, x: Tensor) -> Bytes:
        return Bytes(x.nbytes / self._counter.tokens)

    def _before_a_block(self, block: nn.Module, arguments: Any, options: Any) -> None:
        if self._in_backward:
            return
        x = next(leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor))
        size = self._bytes_of(x)
        self.calls.append(BlockCall(block, weakref.ref(x.untyped_storage()), size, self._counter.live - size))
        self._counter.take_peaks()
        if x.requires_grad:
            x.register_hook(functools.partial(self._after_a_backward_pass, self.calls[-1]))

    def _after_a_block(self, block: nn.Module, arguments: Any, result: Any) -> None:
        if self._in_backward:
            return
        call = self.calls[-1]
        out = tree_leaves(result)[0]
        call.forward = [peak - call.others for peak in self._counter.take_peaks()]
        call.kept = self._counter.live - call.others - self._bytes_of(out)
        call.key_bytes = self._attention.key_bytes
        if out.requires_grad:
            out.register_hook(functools.partial(self._before_a_backward_pass, call))

    def end_forward(self) -> None:
        self._in_backward = True
        for call in self.calls:
            if call.input_storage() is None:
                call.kept -= call.input_bytes

    def _before_a_backward_pass(self, call: BlockCall, grad: Tensor) -> None:
        self.end_backward(grad)
        call.others = self._counter.live - call.kept - self._bytes_of(grad)
        self._current = call
        self._counter.take_peaks()

    def _after_a_backward_pass(self, call: BlockCall, grad: Tensor) -> None:
        if self._current is call:
            self.end_backward(grad)

    def end_backward(self, grad: Tensor | None = None) -> None:
        """End the backward pass of the block in hand, which has made `grad` for its input."""
        if call := self._current:
            self._end_step()
            passed_on = Bytes() if grad is None else self._bytes_of(grad)
            call.deferred = max((call.backward[-1].left - passed_on).per_token, 0)
            self._current = None

    def _main_grad(self, index: int, buffer: Tensor) -> tuple[Tensor, bool]:
        self._end_step()
        self._begun = [index]
        return buffer, False

    def _after_last_use(self, index: int, grad: Tensor | None) -> None:
        if grad is not None:  # autograd has made it, and the engine only now adds it to a bucket
            self._end_step()
            self._begun = [index]
        self._end_step(completed=[index])

    def _end_step(self, completed: Sequence[int] = ()) -> None:
        if call := self._current:
            peaks = [peak - call.others for peak in self._counter.take_peaks()]
            call.backward.append(BackwardStep(self._begun, peaks, self._counter.live - call.others, completed))
        self._begun = []


def trained_parameters(block: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in block.parameters() if parameter.requires_grad]


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
