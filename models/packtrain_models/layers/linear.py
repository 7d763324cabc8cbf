"""Column- and row-parallel linear layers, as in Megatron, with their backward passes written out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from torch.autograd import Function

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import matmul
from packtrain_models.layers.collectives import ChunkProduct, TensorGroup
from packtrain_models.layers.elementwise import build_elementwise
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.gradient_buffers import GradientBuffers
from packtrain_models.layers.lora import AdaptedWeight, register_pair
from packtrain_models.layers.products import DENSE
from packtrain_models.layers.weights import TransposedWeight, build_weight, joined, register_fused
from packtrain_models.parameters import ParameterTable, lora_names, trains
from packtrain_models.parts.elementwise import Elementwise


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


class _Linear(nn.Module):
    """This rank's part of some projections that have one input, fused by rows.

    `before` is a norm or an activation function that is applied to the input first. Every parameter belongs to this
    module itself, so that ZeRO-3 gathers them together.
    """

    _function: ClassVar[Any]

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
        table = config.parameters
        self.group = execution.tensor_group if communicates else TensorGroup()
        self.needs = _BackwardNeeds.of(table, modules, execution.recompute)
        names = [f"{module}.weight" for module in modules]
        self.weight_size = sum(table[name].size_at(execution.place) for name in names)
        self.stored_weight = build_weight(self, "weight", config, execution, names)
        biases = [f"{module}.bias" for module in modules if f"{module}.bias" in table]
        self._biases = register_fused(self, "bias", config, execution, biases)
        is_transposed = config.architecture.projections.get(modules[0], False)
        pairs = []
        start = 0
        for number, (module, name) in enumerate(zip(modules, names, strict=True)):
            columns = slice(start, start + table[name].shape_at(execution.place)[is_transposed])
            for pair in register_pair(self, str(number), config, execution, module, lora_names(module)):
                pairs.append(pair._replace(columns=columns))
            start = columns.stop
        self.adapted = AdaptedWeight(
            TransposedWeight(self.stored_weight) if is_transposed else self.stored_weight, pairs
        )
        self._before = build_elementwise(before, self, config, execution) if before else None

    def forward(self, source: Tensor) -> Tensor:
        x = self._before(source) if self._before else source
        kept = x if self.needs.keeps_input else source
        # A rank with no rows of the one tensor that trains must still join the backward pass's collectives.
        joins = [x.new_empty(0).requires_grad_()] if self.needs.trains and not x.requires_grad else []
        out = self._function.apply(x, kept.detach(), self, *self.adapted.parameters, *joins)
        return out + joined(self._biases) if self._biases else out

    def save(self, ctx: Any, kept: Tensor, down: Tensor | None) -> None:
        """Save what the backward pass needs.

        Every activation must go through `save_for_backward`, since full recomputation can drop only those.
        """
        ctx.save_for_backward(kept if self.needs.reads_input else None, down)
        ctx.layer = self

    def input_from(self, kept: Tensor) -> Tensor:
        """Return the input of the matrix product, from what the forward pass has kept."""
        return self._before.values(kept) if self._before and not self.needs.keeps_input else kept


def _product_with(matrix: Tensor) -> ChunkProduct:
    return ChunkProduct(matrix.shape[1], lambda x, out: matmul(x, matrix, out))


def _only_input_gradient(ctx: Any, grad_x: Tensor | None) -> tuple[Tensor | None, ...]:
    return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)


class _Column(Function):
    """Forward: multiply all tokens by this rank's rows. Backward: sum the input's gradient over the group.

    Each of the backward pass's two collectives runs beside the product that does not need it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, layer: _Linear, *parameters: Tensor) -> Tensor:
        weight = layer.adapted
        all_tokens, out = layer.group.gather_and_multiply(x, _product_with(weight.base.matrix().T))
        down = weight.project_down(DENSE, all_tokens)
        weight.add_update_(DENSE, out, down)
        layer.save(ctx, kept, down)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: _Linear = ctx.layer
        weight = layer.adapted
        kept, down = ctx.saved_tensors
        all_tokens: Callable[[], Tensor | None] = lambda: None  # noqa: E731
        if kept is not None:
            all_tokens = layer.group.start_all_tokens(layer.input_from(kept))
        term = matmul(grad, weight.base.matrix()) if ctx.needs_input_grad[0] else None
        grad_down = weight.add_input_gradient_(DENSE, term, grad)
        grad_x = None if term is None else layer.group.start_combine(term)
        del term
        weight.add_gradients(DENSE, GradientBuffers(), grad, all_tokens(), down, grad_down)
        return _only_input_gradient(ctx, grad_x() if grad_x else None)


class _Row(Function):
    """Forward: multiply by this rank's columns, and sum over the group. Backward: gather the output's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, layer: _Linear, *parameters: Tensor) -> Tensor:
        weight = layer.adapted
        down = weight.project_down(DENSE, x)
        layer.save(ctx, kept, down)

        def add_lora(rows: slice, term: Tensor) -> None:
            weight.add_update_(DENSE, term, None if down is None else down[rows])

        return layer.group.multiply_and_combine(x, _product_with(weight.base.matrix().T), add_lora)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer: _Linear = ctx.layer
        weight = layer.adapted
        kept, down = ctx.saved_tensors
        grad, grad_x = layer.group.gather_and_multiply(grad, _product_with(weight.base.matrix()))
        grad_down = weight.add_input_gradient_(DENSE, grad_x, grad)
        x = None if kept is None else layer.input_from(kept)
        weight.add_gradients(DENSE, GradientBuffers(), grad, x, down, grad_down)
        return _only_input_gradient(ctx, grad_x)


class ColumnLinear(_Linear):
    """A column-parallel layer.

    It takes the activations between layers, and returns this rank's share of the outputs for every token.
    """

    _function = _Column


class RowLinear(_Linear):
    """A row-parallel layer. It takes this rank's share of the inputs, and returns the activations between layers."""

    _function = _Row
