"""A rank's rows of the embeddings or of the output layer, and looking tokens up in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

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


class TableLeaf(NamedTuple):
    """One leaf's rows of a table over the vocabulary."""

    weight: Weight
    held_tokens: range


class VocabLayer(nn.Module):
    """Holds this rank's rows of a table over the vocabulary, with an entry in `tables` for each of its leaves."""

    weight: nn.Parameter  # the first leaf's

    def hold_table(
        self, config: ModelConfig, execution: Execution, name: str, tied: VocabLayer | None = None, mirror: bool = False
    ) -> None:
        """Register this rank's rows of the table `name`.

        `tied` is a layer on this rank that has the same table. A `mirror` is a second copy of a table that another
        pipeline stage holds too.
        """
        self.tables: list[TableLeaf] = tied.tables if tied else []
        self._table_parameters: dict[str, nn.Parameter] = tied._table_parameters if tied else {}
        if tied:
            for attribute, parameter in self._table_parameters.items():
                self.register_parameter(attribute, parameter)
            return
        earlier = dict(self.named_parameters())
        self.tables += (self._build_leaf(config, leaf, name, mirror) for leaf in execution.leaves)
        self._table_parameters |= {key: value for key, value in self.named_parameters() if key not in earlier}

    def _build_leaf(self, config: ModelConfig, execution: Execution, name: str, mirror: bool) -> TableLeaf:
        rows = execution.register(self, "weight", config, name, mirror=mirror)
        box = sharding_of(rows).slices[0].box
        held_tokens = range(box.top, box.bottom)
        weight = weight_in(rows, execution)
        if (rows_name := new_rows_name(name)) in config.parameters:
            new_rows = execution.register(self, "new_rows", config, rows_name, mirror=mirror)
            weight = _WithNewRows(weight, new_rows, config.new_tokens, held_tokens)
        return TableLeaf(weight, held_tokens)


class VocabEmbedding(VocabLayer):
    """An embedding whose vocabulary is split over the tensor-parallel group, as in Megatron."""

    def __init__(self, config: ModelConfig, execution: Execution, name: str, pad: int | None) -> None:
        """Register the table `name`. As in Transformers, looking up the token `pad` gives its row no gradient."""
        super().__init__()
        self.group = execution.tensor_group
        self._pad = pad
        self.hold_table(config, execution, name)
        module = name.removesuffix(".weight")
        self.weights = []
        for table, leaf in zip(self.tables, execution.leaves, strict=True):
            pairs = register_pair(self, "", config, leaf, module, embedding_lora_names(module))
            self.weights.append(AdaptedWeight(TransposedWeight(table.weight), pairs))

    def forward(self, *tiles: Tensor) -> Tensor:
        """Take the token ids of each tile, and return the embeddings of them all."""
        parameters = [parameter for weight in self.weights for parameter in weight.parameters]
        one_hots = ([self._one_hot(tokens, table.held_tokens) for table in self.tables] for tokens in tiles)
        return joined([_Lookup.apply(by_leaf, self, *parameters) for by_leaf in one_hots])

    def _one_hot(self, tokens: Tensor, held_tokens: range) -> OneHot:
        # Other leaves' tokens add zeros. They are spread over the rows, since CUDA adds to one row in sequence.
        columns = (tokens - held_tokens.start) % len(held_tokens)
        is_here = columns + held_tokens.start == tokens
        return OneHot(columns, is_here, is_here if self._pad is None else is_here & (tokens != self._pad))


class _Lookup(torch.autograd.Function):
    """Forward: pick the rows that each leaf holds, and sum over the group. Backward: add to those rows only."""

    @staticmethod
    def forward(ctx: Any, by_leaf: list[OneHot], layer: VocabEmbedding, *parameters: Tensor) -> Tensor:
        ctx.leaves = list(zip(layer.weights, by_leaf, strict=True))
        ctx.group = layer.group
        terms = (
            weight.multiply(LOOKUPS, tokens, weight.project_down(LOOKUPS, tokens)) for weight, tokens in ctx.leaves
        )
        return layer.group.start_combine_leaves(terms)()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = ctx.group.start_all_tokens(grad)()
        for weight, tokens in ctx.leaves:
            down = weight.project_down(LOOKUPS, tokens)
            grad_down = weight.add_input_gradient_(LOOKUPS, None, grad)
            weight.add_gradients(LOOKUPS, GradientBuffers(), grad, tokens, down, grad_down)
        return (None,) * len(ctx.needs_input_grad)
