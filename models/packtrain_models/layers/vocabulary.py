"""A rank's rows of the embeddings or of the output layer, and looking tokens up in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.products import ALL, Products
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.gradient_buffers import GradientBuffers, gradient_sum
from packtrain_models.layers.lora import AdaptedWeight, register_pair
from packtrain_models.layers.products import DENSE, LOOKUPS, OneHot
from packtrain_models.layers.weights import TransposedWeight, Weight, joined, weight_in
from packtrain_models.parameters import embedding_lora_names, new_rows_name


class _WithNewRows:
    """A frozen table in which the rows of some tokens train.

    Those rows are a parameter of their own, replicated on every rank, and are copied into the table for each use.
    """

    def __init__(self, frozen: Weight, new_rows: Tensor, new_tokens: tuple[int, ...], held_tokens: range) -> None:
        self.parameters = [*frozen.parameters, new_rows]
        self._frozen = frozen
        self._new_rows = new_rows
        self._size = len(held_tokens)
        self._rows = [(new, token - held_tokens.start) for new, token in enumerate(new_tokens) if token in held_tokens]

    def matrix(self, part: slice = ALL) -> Tensor:
        values = self._frozen.matrix(part)
        for in_new_rows, in_part in self._runs(part):
            values.data[in_part] = self._new_rows.data[in_new_rows]
        return values

    def add_gradient(self, products: Products, buffers: GradientBuffers, grad: Any, x: Any, scale: float = 1.0) -> None:
        for in_new_rows, in_part in self._runs(products.part) if self._new_rows.requires_grad else ():
            columns = grad.some_columns(in_part, x.dtype) if isinstance(grad, OneHot) else grad[:, in_part].contiguous()
            DENSE.add_outer_(gradient_sum(self._new_rows)[in_new_rows], columns, x, scale, False)

    def _runs(self, part: slice) -> Iterator[tuple[slice, slice]]:
        """Yield where consecutive new tokens lie among the new rows, and within this part of the table."""
        rows = range(self._size)[part]
        runs: list[list[int]] = []
        for new, row in self._rows:
            if row not in rows:
                continue
            if runs and (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]) == (new, row - rows.start):
                runs[-1][2] += 1
            else:
                runs.append([new, row - rows.start, 1])
        return ((slice(new, new + count), slice(row, row + count)) for new, row, count in runs)


class VocabLayer(nn.Module):
    """Holds this rank's rows of a table over the vocabulary, as the `Weight` named `table`."""

    def hold_table(
        self, config: ModelConfig, execution: Execution, name: str, tied: VocabLayer | None = None, mirror: bool = False
    ) -> None:
        """Register this rank's rows of the table `name`.

        `tied` is a layer on this rank that has the same table. A `mirror` is a second copy of a table that another
        pipeline stage holds too.
        """
        self.weight: nn.Parameter = tied.weight if tied else execution.parameter(config, name, mirror=mirror)
        box = sharding_of(self.weight).slices[0].box
        self.held_tokens = range(box.top, box.bottom)
        self.table = weight_in(self.weight, execution)
        if (rows_name := new_rows_name(name)) in config.parameters:
            self.new_rows: nn.Parameter = (
                tied.new_rows if tied else execution.parameter(config, rows_name, mirror=mirror)
            )
            self.table = _WithNewRows(self.table, self.new_rows, config.new_tokens, self.held_tokens)


class VocabEmbedding(VocabLayer):
    """An embedding whose vocabulary is split over the tensor-parallel group, as in Megatron."""

    def __init__(self, config: ModelConfig, execution: Execution, name: str, pad: int | None) -> None:
        """Register the table `name`. As in Transformers, looking up the token `pad` gives its row no gradient."""
        super().__init__()
        self.group = execution.tensor_group
        self._pad = pad
        self.hold_table(config, execution, name)
        module = name.removesuffix(".weight")
        pairs = register_pair(self, "", config, execution, module, embedding_lora_names(module))
        self.adapted = AdaptedWeight(TransposedWeight(self.table), pairs)

    def forward(self, *tiles: Tensor) -> Tensor:
        """Take the token ids of each tile, and return the embeddings of them all."""
        return joined([_Lookup.apply(self._one_hot(tokens), self, *self.adapted.parameters) for tokens in tiles])

    def _one_hot(self, tokens: Tensor) -> OneHot:
        # Other ranks' tokens add zeros. They are spread over the rows, since CUDA adds to one row in sequence.
        columns = (tokens - self.held_tokens.start) % len(self.held_tokens)
        is_here = columns + self.held_tokens.start == tokens
        return OneHot(columns, is_here, is_here if self._pad is None else is_here & (tokens != self._pad))


class _Lookup(torch.autograd.Function):
    """Forward: pick the rows that this rank holds, and sum over the group. Backward: add to those rows only."""

    @staticmethod
    def forward(ctx: Any, tokens: OneHot, layer: VocabEmbedding, *parameters: Tensor) -> Tensor:
        ctx.tokens = tokens
        ctx.layer = layer
        term = layer.adapted.multiply(LOOKUPS, tokens, layer.adapted.project_down(LOOKUPS, tokens))
        return layer.group.start_combine(term)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight: AdaptedWeight = ctx.layer.adapted
        grad = ctx.layer.group.start_all_tokens(grad)()
        down = weight.project_down(LOOKUPS, ctx.tokens)
        grad_down = weight.add_input_gradient_(LOOKUPS, None, grad)
        weight.add_gradients(LOOKUPS, GradientBuffers(), grad, ctx.tokens, down, grad_down)
        return (None,) * len(ctx.needs_input_grad)
