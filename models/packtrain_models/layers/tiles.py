"""Running a block on a long sample one tile of tokens at a time. It keeps only its input, as a recomputed block does.

Each tile goes through the block's ordinary code, so its norms, its MLP and its experts never see more than a tile. Only
the keys and values of all tiles exist at once.
"""

from __future__ import annotations

import functools
from collections import defaultdict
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
    """A block must have these methods to be run tile by tile."""

    def on_a_tile(self, x: Tensor, tile_pass: TilePass) -> Tensor:
        """Run the block on one tile."""

    def store_keys(self, x: Tensor, tile_pass: TilePass) -> None:
        """Compute only a tile's keys and values, and store them for the later tiles."""


def split_by_tile(x: Tensor, tiles: Sequence[TokenBatch]) -> Sequence[Tensor]:
    """Split the activations between layers, of which a rank has a part of each tile under sequence parallelism."""
    if len(tiles) == 1:
        return [x]
    ranks = sum(len(tile.tokens) for tile in tiles) // len(x)
    return x.split([len(tile.tokens) // ranks for tile in tiles])


def _with_rows(tiles: Sequence[TilePass], x: Tensor, other: Tensor) -> list[tuple[TilePass, Tensor, Tensor]]:
    """Give the tiles new stores for their keys, and pair each with its rows of the two tensors."""
    batches = [tile_pass.batch for tile_pass in tiles]
    assert batches[-1].tile is not None
    stores = defaultdict[int, KeyStore](functools.partial(KeyStore, batches[-1].tile.keys.stop))
    with_the_stores = (replace(tile_pass, key_stores=stores) for tile_pass in tiles)
    return list(zip(with_the_stores, split_by_tile(x, batches), split_by_tile(other, batches), strict=True))


def in_turn(block: TiledBlock, purpose: str, tiles: Sequence[T]) -> Iterable[T]:
    """Return the tiles unchanged. A memory trace replaces this function, to skip tiles like those that it has seen."""
    return tiles


class InTiles(torch.autograd.Function):
    """Forward: run the block tile by tile. Backward: recompute the keys, and then each tile from the last.

    The block's matrices add to their gradients themselves. Autograd reports their last use after the last tile.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: TiledBlock, tiles: Sequence[TilePass], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.block = block
        ctx.tiles = tiles
        ctx.vectors = [p for p in parameters if p.requires_grad and sharding_of(p).kind.is_a_vector]
        out = torch.empty_like(x)
        for tile_pass, rows, results in in_turn(block, "forward", _with_rows(tiles, x, out)):
            results.copy_(block.on_a_tile(rows, tile_pass))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block: TiledBlock = ctx.block
        (x,) = ctx.saved_tensors
        grad = grad.contiguous()  # each tile's part is overwritten with its input's gradient
        tiles = _with_rows(ctx.tiles, x, grad)
        for tile_pass, rows, _ in in_turn(block, "keys", tiles[:-1]):
            block.store_keys(rows, tile_pass)
        for tile_pass, rows, grad_rows in in_turn(block, "backward", tiles[::-1]):
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                gradients = torch.autograd.grad(
                    block.on_a_tile(rows, tile_pass), [rows, *ctx.vectors], grad_rows, allow_unused=True
                )
            grad_rows.copy_(gradients[0])
            for vector, term in zip(ctx.vectors, gradients[1:], strict=True):
                if term is not None:
                    gradient_sum(vector).add_(term)
            del gradients
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
