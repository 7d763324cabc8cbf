"""The interface of a family of models, which reads a Transformers config into a `ModelConfig`. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from packtrain_models.config import ModelConfig


class Family(Protocol):
    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        """Refuses by name whatever would change the maths in a way that is not implemented."""

    def unread_keys(self, raw: Mapping[str, Any]) -> list[str]: ...

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """The config with these keys changed, whichever of two spellings each side uses."""

    def shrunk(self, raw: Mapping[str, Any], layers: int) -> dict[str, Any]:
        """A narrow model with the same heads, vocabulary and options, so that it is divided in the same way."""
