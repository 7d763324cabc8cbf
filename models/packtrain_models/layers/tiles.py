"""A block on a long sample, one tile of tokens at a time. It keeps only its input, as a recomputed block does.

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

T = TypeVar("T")


class Tiled(Protocol):
    def on_a_tile(self, x: Tensor, tile: TokenBatch) -> Tensor: ...

    def store_keys(self, x: Tensor, tile: TokenBatch) -> None: ...


def by_tile(x: Tensor, tiles: Sequence[TokenBatch]) -> Sequence[Tensor]:
    """`x` is as activations are kept between layers, where a rank may have a part of each tile."""
    if len(tiles) == 1:
        return [x]
    parts = sum(len(tile.tokens) for tile in tiles) // len(x)
    return x.split([len(tile.tokens) // parts for tile in tiles])


def _with_a_store(tiles: Sequence[TokenBatch]) -> list[TokenBatch]:
    assert tiles[-1].tile is not None
    store = KeyStore(tiles[-1].tile.keys.stop)
    return [replace(tile, key_store=store) for tile in tiles]


def in_turn(block: Tiled, purpose: str, tiles: Sequence[T]) -> Iterable[T]:
    """A trace puts a function here that passes over the tiles whose like it has seen."""
    return tiles


class InTiles(torch.autograd.Function):
    """The block's matrices add to their gradients themselves. Autograd tells of their last use after the last tile."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Tiled, tiles: Sequence[TokenBatch], *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.block = block
        ctx.tiles = tiles
        ctx.vectors = [each for each in parameters if each.requires_grad and len(sharding_of(each).spec.shape) < 2]
        out = torch.empty_like(x)
        parts = list(zip(_with_a_store(tiles), by_tile(x, tiles), by_tile(out, tiles), strict=True))
        for tile, rows, results in in_turn(block, "forward", parts):
            results.copy_(block.on_a_tile(rows, tile))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block: Tiled = ctx.block
        (x,) = ctx.saved_tensors
        grad = grad.contiguous()  # each tile's part is overwritten with its input's gradient
        tiles = list(zip(_with_a_store(ctx.tiles), by_tile(x, ctx.tiles), by_tile(grad, ctx.tiles), strict=True))
        for tile, rows, _ in in_turn(block, "keys", tiles[:-1]):
            block.store_keys(rows, tile)
        for tile, rows, grad_rows in in_turn(block, "backward", tiles[::-1]):
            with torch.enable_grad():
                rows = rows.detach().requires_grad_()
                found = torch.autograd.grad(
                    block.on_a_tile(rows, tile), [rows, *ctx.vectors], grad_rows, allow_unused=True
                )
            grad_rows.copy_(found[0])
            for vector, term in zip(ctx.vectors, found[1:], strict=True):
                if term is not None:
                    gradient_sum(vector).add_(term)
            del found
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
