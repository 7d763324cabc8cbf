"""A rank's rows of the embeddings or of the output layer, and looking tokens up in them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain_models.config import ModelConfig
from packtrain_models.devices.backend import add_product_, backend_of, matmul
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.gradient_buffers import add_weight_gradient, gradient_sum
from packtrain_models.layers.weight import stacked
from packtrain_models.parameters import embedding_lora_names, new_rows_name


class Pair(NamedTuple):
    """LoRA's matrices. The one over the vocabulary is cut as the table is."""

    a: Tensor  # [rank, tokens] for the embeddings, and [rank, hidden] for the output layer
    b: Tensor  # [hidden, rank] and [tokens, rank]
    scale: float


class Table(NamedTuple):
    """Where the table is frozen, the rows of new tokens train apart from it, and are copied into it for each use."""

    weight: Tensor
    first_token: int
    new_rows: Tensor | None = None  # [new tokens, hidden], whole on every rank
    own_new_rows: tuple[tuple[int, int], ...] = ()  # for each that this rank has, its row there and in `weight`
    lora: Pair | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [
            self.weight,
            *([] if self.new_rows is None else [self.new_rows]),
            *((self.lora.a, self.lora.b) if self.lora else ()),
        ]

    def current(self) -> Tensor:
        if self.new_rows is not None:
            for new, own in _runs(self.own_new_rows):
                self.weight.data[own] = self.new_rows.data[new]
        return self.weight

    def add_to_new_rows(self, coefficients: Tensor, first_row: int, x: Tensor, scale: float) -> None:
        """`coefficients`: [tokens, rows], the gradients of the products of `x` with `weight` from that row on."""
        if self.new_rows is None:
            return
        for new, own in _runs(pair for pair in self.own_new_rows if 0 <= pair[1] - first_row < coefficients.shape[1]):
            columns = coefficients[:, own.start - first_row : own.stop - first_row].contiguous()
            add_product_(gradient_sum(self.new_rows)[new], columns.T, x, scale)


def _runs(pairs: Iterable[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Pairs of row numbers as pairs of slices. New tokens are nearly always consecutive."""
    runs: list[tuple[slice, slice]] = []
    for new, own in pairs:
        if runs and (runs[-1][0].stop, runs[-1][1].stop) == (new, own):
            runs[-1] = slice(runs[-1][0].start, new + 1), slice(runs[-1][1].start, own + 1)
        else:
            runs.append((slice(new, new + 1), slice(own, own + 1)))
    return runs


class Lookup(torch.autograd.Function):
    """Forward: the rows that this rank holds, summed over the group. Backward: adds to those rows only."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Table, pad: int | None, group: TensorGroup, *_: Tensor) -> Tensor:
        # Other ranks' tokens add zeros. They are spread over the rows, since CUDA adds to one row in sequence.
        rows = (tokens - table.first_token) % len(table.weight)
        here = rows + table.first_token == tokens
        ctx.table = table
        ctx.rows = rows
        ctx.group = group
        ctx.learns = here if pad is None else here & (tokens != pad)
        ctx.here = here
        values = table.current()[rows]
        if lora := table.lora:
            add_product_(values, lora.a.T[rows], lora.b.T, lora.scale)
        return group.start_combine(values.where(here[:, None], 0))()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table = ctx.table
        grad = ctx.group.start_all_tokens(grad)()
        lora = table.lora
        if lora and lora.b.requires_grad:
            add_weight_gradient(lora.b, grad, lora.a.T[ctx.rows].where(ctx.here[:, None], 0), lora.scale)
        grad = grad.where(ctx.learns[:, None], 0)
        if lora and lora.a.requires_grad:
            by_token = grad.new_zeros(lora.a.shape[::-1], dtype=torch.float32)
            backend_of(grad).add_rows_(by_token, ctx.rows, matmul(grad, lora.b).float())
            gradient_sum(lora.a).add_(by_token.T, alpha=lora.scale)
        for _, own in _runs(table.own_new_rows):
            chosen = ctx.rows[:, None] == torch.arange(own.start, own.stop, device=grad.device)
            table.add_to_new_rows(chosen.to(grad.dtype), own.start, grad, 1.0)
        if table.weight.requires_grad:
            total = gradient_sum(table.weight)
            backend_of(grad).add_rows_(total, ctx.rows, grad.to(total.dtype))
        return (None,) * len(ctx.needs_input_grad)


class VocabLayer(nn.Module):
    """Holds this rank's rows of a table over the vocabulary."""

    def hold(
        self, config: ModelConfig, execution: Execution, name: str, tied: VocabLayer | None = None, mirror: bool = False
    ) -> None:
        """`tied` has the same table on this rank; a `mirror` is a second copy of one on another pipeline stage."""
        self.weight: nn.Parameter = tied.weight if tied else execution.parameter(config, name, mirror=mirror)
        self.new_rows: nn.Parameter | None = None
        self._own_new_rows: tuple[tuple[int, int], ...] = ()
        if new_rows_name(name) in config.parameters:
            self.new_rows = tied.new_rows if tied else execution.parameter(config, new_rows_name(name), mirror=mirror)
            box = sharding_of(self.weight).slices[0].box
            rows = enumerate(config.new_tokens)
            self._own_new_rows = tuple((new, token - box.top) for new, token in rows if box.top <= token < box.bottom)

    def hold_lora(self, config: ModelConfig, execution: Execution, names: tuple[str, str]) -> None:
        self._lora_scale = config.scale_of(names[0].partition(".lora_")[0])
        self.a, self.b = (execution.parameter(config, name) if name in config.parameters else None for name in names)

    @property
    def table(self) -> Table:
        lora = None if self.a is None or self.b is None else Pair(self.a, self.b, self._lora_scale)
        return Table(self.weight, sharding_of(self.weight).slices[0].box.top, self.new_rows, self._own_new_rows, lora)


class VocabEmbedding(VocabLayer):
    def __init__(self, config: ModelConfig, execution: Execution, name: str, pad: int | None) -> None:
        super().__init__()
        self._group = execution.group
        self._pad = pad
        self.hold(config, execution, name)
        self.hold_lora(config, execution, embedding_lora_names(name.removesuffix(".weight")))

    def forward(self, *tiles: Tensor) -> Tensor:
        """From the tokens of each tile, the rows of them all."""
        table = self.table
        return stacked([Lookup.apply(tokens, table, self._pad, self._group, *table.parameters) for tokens in tiles])
