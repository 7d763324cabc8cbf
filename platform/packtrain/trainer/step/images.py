"""Fetching and decoding the images of a rank's micro-batch."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

from packtrain.data.cache.image_store import IMAGES, store_in, stored_bytes
from packtrain.data.cache.token_files import TokenFiles
from packtrain.data.images.decoding import decoded
from packtrain.node.launch import RunSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_images import Pixels, with_images

_pixel_maker = functools.lru_cache(maxsize=1)(pickle.loads)


def with_its_images(batch: TokenBatch, run: RunSpec, mesh: Mesh) -> TokenBatch:
    """Return the micro-batch with the images that its tokens name. Only the first pipeline stage reads them."""
    if not (vision := run.config.vision):
        return batch

    def pixels_of(keys: list[str]) -> Sequence[Pixels]:
        return [_pixel_maker(vision.pixels)(decoded(stored_bytes(_files(key, run, mesh), key))) for key in keys]

    grid_positions: Any = None
    if vision.has_grid_positions:
        from packtrain_models.from_transformers.whole_model import GridPositions

        grid_positions = GridPositions(vision.written)
    return with_images(batch, run.config, pixels_of if mesh.is_first_stage else None, grid_positions)


def _files(key: str, run: RunSpec, mesh: Mesh) -> TokenFiles:
    """Return a reader of the node's cache and of the store that has this image, which may be a replayed run's."""
    data = run.recipe.data
    store = run.data.store or store_in(data.store or run.recipe.run.dir)
    if (replayed := store_in(data.replay)) and replayed.has(f"{IMAGES}/{key}"):
        store = replayed
    return TokenFiles(mesh.tokens_root, store, data.disk_budget_gb)
