"""Column- and row-parallel linear layers, as in Megatron, with their backward passes written out.

Between the two, a rank has a tensor for each of its leaves, which are described in `collectives.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import matmul
from packtrain_models.layers.collectives import ChunkProduct, PartialProduct, TensorGroup
from packtrain_models.layers.dropout import Dropout
from packtrain_models.layers.elementwise import build_elementwise
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import GradientBuffers, gradient_sum
from packtrain_models.layers.lora import AdaptedWeight, register_pair
from packtrain_models.layers.products import DENSE
from packtrain_models.layers.weights import TransposedWeight, Weight, build_weight, joined, register_fused
from packtrain_models.parameters import ParameterTable, lora_names, trains
from packtrain_models.parts.elementwise import Elementwise
from packtrain_models.sharding import boxes_of


class _BackwardNeeds(NamedTuple):
    """What a linear layer's backward pass needs. It follows from the table, so every rank of a group decides alike."""

    trains: bool  # whether any of its tensors does
    reads_input: bool  # for the gradient of its matrix or of a LoRA A
    keeps_input: bool  # otherwise it computes the input again from what came before, if it reads it at all

    @classmethod
    def of(cls, table: ParameterTable, modules: Sequence[str], recompute: str) -> _BackwardNeeds:
        a_names, b_names = zip(*map(lora_names, modules), strict=True)
        base_trains = any(trains(table, f"{module}.weight") for module in modules)
        reads_input = base_trains or any(trains(table, name) for name in a_names)
        others = (*b_names, *(f"{module}.bias" for module in modules))
        return cls(
            trains=reads_input or any(trains(table, name) for name in others),
            reads_input=reads_input,
            # An input is not worth keeping for the small gradient of a LoRA matrix alone.
            keeps_input=base_trains and recompute != "selective",
        )


class _Leaf(NamedTuple):
    """One leaf's part of a linear layer."""

    stored: Weight  # as the table has it, which may be transposed
    weight: AdaptedWeight
    biases: Sequence[Tensor]

    @classmethod
    def build(cls, owner: nn.Module, config: ModelConfig, execution: Execution, modules: Sequence[str]) -> _Leaf:
        table = config.parameters
        names = [f"{module}.weight" for module in modules]
        stored = build_weight(owner, "weight", config, execution, names)
        bias_names = [f"{module}.bias" for module in modules if f"{module}.bias" in table]
        biases = register_fused(owner, "bias", config, execution, bias_names)
        is_transposed = config.architecture.projections.get(modules[0], False)
        pairs = []
        start = 0
        for number, (module, name) in enumerate(zip(modules, names, strict=True)):
            columns = slice(start, start + table[name].shape_at(execution.place)[is_transposed])
            for pair in register_pair(owner, str(number), config, execution, module, lora_names(module)):
                pairs.append(pair._replace(columns=columns, dropout=_dropout_of(module, config, execution)))
            start = columns.stop
        return cls(stored, AdaptedWeight(TransposedWeight(stored) if is_transposed else stored, pairs), biases)


def _dropout_of(module: str, config: ModelConfig, execution: Execution) -> Dropout | None:
    """Return the dropout on the columns of a module's input that this leaf has."""
    if not config.lora_dropout:
        return None
    (box,) = boxes_of(config.parameters[lora_names(module)[0]], execution.place)
    return Dropout(config.lora_dropout, module, range(box.left, box.right), execution.kernels)


class _Linear(nn.Module):
    """This rank's part of some projections that have one input, fused by rows.

    `before` is a norm or an activation function that is applied to the input first. Every parameter belongs to this
    module itself, so that ZeRO-3 gathers them together.
    """

    def __init__(
        self,
        config: ModelConfig,
        execution: Execution,
        modules: Sequence[str],
        before: Elementwise | None = None,
        communicates: bool = True,
    ) -> None:
        """Register the parameters of `modules`.

        Unless the layer `communicates`, its caller gathers the tokens and sums the ranks' terms.
        """
        super().__init__()
        self.group = execution.tensor_group if communicates else TensorGroup()
        self.needs = _BackwardNeeds.of(config.parameters, modules, execution.recompute)
        specs = [config.parameters[f"{module}.weight"] for module in modules]
        self.weight_size = sum(spec.size_at(leaf.place) for spec in specs for leaf in execution.leaves)
        self.leaves = [_Leaf.build(self, config, leaf, modules) for leaf in execution.leaves]
        self.weights = [leaf.weight for leaf in self.leaves]
        self._token_keys = execution.token_keys
        self._before = build_elementwise(before, self, config, execution) if before else None

    def _multiply(self, function: Any, sources: Sequence[Tensor], *biases: Tensor) -> Any:
        """Apply `before` to each source, and then the autograd function of this kind of layer."""
        inputs = [self._before(source) if self._before else source for source in sources]
        kept = [x.detach() for x in (inputs if self.needs.keeps_input else sources)]
        # A rank with no rows of the one tensor that trains must still join the backward pass's collectives.
        joins = [inputs[0].new_empty(0).requires_grad_()] if self.needs.trains and not inputs[0].requires_grad else []
        parameters = (parameter for weight in self.weights for parameter in weight.parameters)
        return function.apply(self, kept, *inputs, *parameters, *biases, *joins)

    def begin(self, ctx: Any) -> list[AdaptedWeight]:
        """Return each leaf's weight for this forward pass, and keep them for its backward pass."""
        ctx.weights = [weight.with_dropout(self._token_keys.current) for weight in self.weights]
        return ctx.weights

    def save(self, ctx: Any, kept: Sequence[Tensor], downs: Sequence[Tensor | None]) -> None:
        """Save what the backward pass needs: each leaf's `down`, and then each input.

        Every activation must go through `save_for_backward`, since full recomputation can drop only those.
        """
        ctx.save_for_backward(*downs, *(x if self.needs.reads_input else None for x in kept))
        ctx.layer = self

    def input_from(self, kept: Tensor) -> Tensor:
        """Return the input of the matrix product, from what the forward pass has kept."""
        return self._before.values(kept) if self._before and not self.needs.keeps_input else kept


def _product_with(matrix: Tensor) -> ChunkProduct:
    return ChunkProduct(matrix.shape[1], lambda x, out: matmul(x, matrix, out))


def _only_input_gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, None, *grads, *[None] * (len(ctx.needs_input_grad) - 2 - len(grads))


class _Column(Function):
    """Forward: multiply all tokens by each leaf's rows. Backward: sum the input's gradient over the group.

    Each of the backward pass's two collectives runs beside the product that does not need it.
    """

    @staticmethod
    def forward(ctx: Any, layer: _Linear, kept: list[Tensor], x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights = layer.begin(ctx)
        products = (_product_with(weight.base.matrix().T) for weight in weights)
        all_tokens, outs = layer.group.gather_and_multiply(x, products)
        downs = [weight.project_down(DENSE, all_tokens) for weight in weights]
        for weight, out, down in zip(weights, outs, downs, strict=True):
            weight.add_update_(DENSE, out, down)
        layer.save(ctx, kept, downs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layer: _Linear = ctx.layer
        weights: list[AdaptedWeight] = ctx.weights
        *downs, kept = ctx.saved_tensors
        all_tokens: Callable[[], Tensor | None] = lambda: None  # noqa: E731
        if kept is not None:
            all_tokens = layer.group.start_all_tokens(layer.input_from(kept))
        grad_downs = []

        def input_gradient(weight: AdaptedWeight, grad: Tensor) -> Tensor:
            term, grad_down = weight.input_gradient(DENSE, grad)
            grad_downs.append(grad_down)
            return term

        grad_x = None
        if ctx.needs_input_grad[2]:
            grad_x = layer.group.start_combine_leaves(map(input_gradient, weights, grads))
        else:
            by_leaf = zip(weights, grads, strict=True)
            grad_downs += (weight.add_input_gradient_(DENSE, None, grad) for weight, grad in by_leaf)
        x = all_tokens()
        for weight, grad, down, grad_down in zip(weights, grads, downs, grad_downs, strict=True):
            weight.add_gradients(DENSE, GradientBuffers(), grad, x, down, grad_down)
        del x
        return _only_input_gradients(ctx, grad_x() if grad_x else None)


def _add_lora(weight: AdaptedWeight, down: Tensor | None, rows: slice, term: Tensor) -> None:
    weight.add_update_(DENSE, term, None if down is None else down[rows])


class _Row(Function):
    """Forward: multiply by each leaf's columns, sum over the group, and add the bias. Backward: gather the gradient."""

    @staticmethod
    def forward(ctx: Any, layer: _Linear, kept: list[Tensor], *tensors: Tensor) -> Tensor:
        weights = layer.begin(ctx)
        inputs = tensors[: len(kept)]
        downs = [weight.project_down(DENSE, x) for weight, x in zip(weights, inputs, strict=True)]
        layer.save(ctx, kept, downs)

        def terms() -> Iterator[PartialProduct]:
            for weight, x, down in zip(weights, inputs, downs, strict=True):
                add = functools.partial(_add_lora, weight, down)
                yield PartialProduct(x, _product_with(weight.base.matrix().T), add)

        out = layer.group.multiply_and_combine(terms())
        biases = layer.leaves[0].biases
        return out.add_(joined(biases)) if biases else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: _Linear = ctx.layer
        weights: list[AdaptedWeight] = ctx.weights
        saved = ctx.saved_tensors
        for bias in (bias for bias in layer.leaves[0].biases if bias.requires_grad):
            for rows in layer.group.token_leaves(grad):
                gradient_sum(bias).add_(rows.sum(0, dtype=torch.float32))
        products = (_product_with(weight.base.matrix()) for weight in weights)
        grad, grad_inputs = layer.group.gather_and_multiply(grad, products)
        count = len(grad_inputs)
        for weight, grad_x, down, kept in zip(weights, grad_inputs, saved[:count], saved[count:], strict=True):
            grad_down = weight.add_input_gradient_(DENSE, grad_x, grad)
            x = None if kept is None else layer.input_from(kept)
            weight.add_gradients(DENSE, GradientBuffers(), grad, x, down, grad_down)
        return _only_input_gradients(ctx, *grad_inputs)


class ColumnLinear(_Linear):
    """A column-parallel layer.

    It takes the activations between layers, and returns each of this rank's leaves' outputs for every token.
    """

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        by_leaf = zip(self._multiply(_Column, [x]), self.leaves, strict=True)
        return tuple(out + joined(leaf.biases) if leaf.biases else out for out, leaf in by_leaf)


class RowLinear(_Linear):
    """A row-parallel layer. It takes each of this rank's leaves' inputs, and returns the activations between layers."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._multiply(_Row, inputs, *self.leaves[0].biases)
