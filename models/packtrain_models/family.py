"""The interface of a family of models, which reads a Transformers config into a `ModelConfig`. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from packtrain_models.architecture import Architecture
from packtrain_models.config import ModelConfig

__all__ = ["Architecture", "Family"]  # the two protocols that a new family implements


class Family(Protocol):
    """Reads and changes the Transformers configs of one `model_type`. `raw` is the content of a config.json."""

    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        """Return the model that `raw` describes.

        A setting that would change the maths in a way that is not implemented raises a `ModelError` that names it.
        """

    def unread_keys(self, raw: Mapping[str, Any]) -> list[str]:
        """Return the keys of `raw` that this family ignores."""

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return `raw` with these keys changed, even where the two use different spellings of one setting."""

    def shrunk(self, raw: Mapping[str, Any], layers: int) -> dict[str, Any]:
        """Return the config of a narrow model with the same heads, vocabulary and options, which is sharded alike."""
