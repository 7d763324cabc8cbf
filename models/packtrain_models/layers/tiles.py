"""Running a block on a long sample one tile of tokens at a time. It keeps only its input, as a recomputed block does.

Each tile goes through the block's ordinary code, so its norms, its MLP and its experts never see more than a tile. Only
the keys and values of all tiles exist at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.context_attention import KeyStore
from packtrain_models.layers.execution import sharding_of
from packtrain_models.layers.gradient_buffers import gradient_sum
from packtrain_models.layers.passes import TilePass

T = TypeVar("T")


class TiledBlock(Protocol):
    def on_a_tile(self, x: Tensor, current: TilePass) -> Tensor: ...

    def store_keys(self, x: Tensor, current: TilePass) -> None: ...


def split_by_tile(x: Tensor, tiles: Sequence[TokenBatch]) -> Sequence[Tensor]:
    """Split the activations between layers, of which a rank has a part of each tile under sequence parallelism."""
    if len(tiles) == 1:
        return [x]
    ranks = sum(len(tile.tokens) for tile in tiles) // len(x)
    return x.split([len(tile.tokens) // ranks for tile in tiles])


def _with_rows(tiles: Sequence[TilePass], x: Tensor, other: Tensor) -> list[tuple[TilePass, Tensor, Tensor]]:
    """Give the tiles a new store for their keys, and pair each with its rows of the two tensors."""
    batches = [current.batch for current in tiles]
    assert batches[-1].tile is not None
    store = KeyStore(batches[-1].tile.keys.stop)
    with_the_store = (replace(current, key_store=store) for current in tiles)
    return list(zip(with_the_store, split_by_tile(x, batches), split_by_tile(other, batches), strict=True))


def in_turn(block: TiledBlock, purpose: str, tiles: Sequence[T]) -> Iterable[T]:
    """Return the tiles. A trace replaces this function, to pass over tiles like those that it has seen."""
    return tiles


class InTiles(torch.autograd.Function):
    """The block's matrices add to their gradients themselves. Autograd tells of their last use after the last tile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: TiledBlock, tiles: Sequence[TilePass], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.block = block
        ctx.tiles = tiles
        ctx.vectors = [each for each in parameters if each.requires_grad and sharding_of(each).kind.is_a_vector]
        out = torch.empty_like(x)
        for current, rows, results in in_turn(block, "forward", _with_rows(tiles, x, out)):
            results.copy_(block.on_a_tile(rows, current))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block: TiledBlock = ctx.block
        (x,) = ctx.saved_tensors
        grad = grad.contiguous()  # each tile's part is overwritten with its input's gradient
        tiles = _with_rows(ctx.tiles, x, grad)
        for current, rows, _ in in_turn(block, "keys", tiles[:-1]):
            block.store_keys(rows, current)
        for current, rows, grad_rows in in_turn(block, "backward", tiles[::-1]):
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                gradients = torch.autograd.grad(
                    block.on_a_tile(rows, current), [rows, *ctx.vectors], grad_rows, allow_unused=True
                )
            grad_rows.copy_(gradients[0])
            for vector, term in zip(ctx.vectors, gradients[1:], strict=True):
                if term is not None:
                    gradient_sum(vector).add_(term)
            del gradients
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
