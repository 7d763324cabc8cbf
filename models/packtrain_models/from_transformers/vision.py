"""The `Vision` of one of Transformers' image-text models. Imports no torch."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain_models.vision import Vision


class TransformersVision(Vision):
    """A tower and a projector whose layers and whose tensors' names are Transformers' own."""

    def names_in_memory(self, stored: Sequence[str]) -> dict[str, str]:
        from packtrain_models.from_transformers.whole_model import renamed_in_memory

        return {name: new for name, new in renamed_in_memory(self.written, stored).items() if new in self.table}
