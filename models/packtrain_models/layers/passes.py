"""What belongs to one forward pass through the model, as opposed to the batch, which never changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from packtrain_models.batch import TokenBatch
from packtrain_models.layers.context_attention import KeyStore
from packtrain_models.layers.rope import Angles
from packtrain_models.layers.routers import Routing
from packtrain_models.vision import Vision


@dataclass(frozen=True)
class TilePass:
    """The state of one tile's forward pass, which a sublayer gets beside the residual stream.

    Most micro-batches are one tile.
    """

    batch: TokenBatch  # the tile
    routing: Routing | None = None  # in a model with experts
    vision: Vision | None = None
    angles: Angles = field(default_factory=dict)
    key_stores: Mapping[int, KeyStore] | None = None  # the current layer's by leaf, where there are several tiles
