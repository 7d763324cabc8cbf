"""What is known of a model's vision tower and its projector, as plain data. Imports no torch."""

from __future__ import annotations

import abc
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from packtrain_models.parameters import ParameterTable, TensorSpec

_PROJECTOR = re.compile(r"project(or|ion_head)|connector|merger|aligner|resampler|embed_vision|adapter|image_newline")


@dataclass(frozen=True)
class Vision(abc.ABC):
    """The parts of an image-text model that turn an image into rows of the text model's input.

    Their tensors have the names that they have in Transformers' whole model, and lie on the first pipeline stage.
    `vision_check.py` fills in the fields that only running a small copy shows.
    """

    written: str  # the whole model's config.json
    trains: str  # as the recipe's `model.vision`
    table: ParameterTable = field(compare=False)  # as if all of it trained
    projections: tuple[str, ...]  # its linear layers, which LoRA can adapt
    text_model: str  # the name of the text model within the whole model
    has_grid_positions: bool  # whether each token has a position in time, height and width, as in Qwen's M-RoPE
    two_way_layers: str = "none"  # the layers in which an image's tokens see its later ones: none, sliding or all
    patches_per_token: float = 1.0  # the rows that pass through the tower for each row that the text model gets
    patches_in_view: int = 0  # the patches that attend to each other, in the image that it was checked on
    pixels: bytes = field(default=b"", compare=False, repr=False)  # a pickled `PixelMaker`

    @abc.abstractmethod
    def names_in_memory(self, stored: Sequence[str]) -> dict[str, str]:
        """Map those of a folder's tensor names that belong to these parts to their names in `table`."""

    @functools.cached_property
    def projector(self) -> list[str]:
        """The names of the projector's tensors. The others are the tower's."""
        return [name for name, spec in self.table.items() if _PROJECTOR.search(name) and not spec.buffer]

    def tensors(self) -> dict[str, TensorSpec]:
        """Return these parts' entries of the parameter table, frozen as far as `trains` says."""
        trained = {"frozen": (), "projector": self.projector, "all": self.table}[self.trains]
        return {name: spec if name in trained else spec.frozen() for name, spec in self.table.items()}

    def owns(self, name: str) -> bool:
        """Whether a module or a tensor of this name, which may be a LoRA matrix, belongs to these parts."""
        return f"{name}.".startswith(self._prefixes)

    @functools.cached_property
    def _prefixes(self) -> tuple[str, ...]:
        return tuple({".".join(name.split(".")[:2]) + "." for name in self.table})

    def looks_ahead(self, window: int | None) -> bool:
        """Whether an image's tokens see its later ones, in a layer with this sliding window."""
        return self.two_way_layers == "all" or (self.two_way_layers == "sliding" and window is not None)

    @functools.cached_property
    def _tower_matrices(self) -> list[TensorSpec]:
        weights = (f"{module}.weight" for module in self.projections)
        return [self.table[name] for name in weights if name not in self.projector]

    @functools.cached_property
    def _layers(self) -> int:
        return len({found[0] for name in self.projections if (found := re.search(r"(layers|blocks)\.\d+", name))}) or 1

    @functools.cached_property
    def _width(self) -> int:
        return min((spec.shape[1] for spec in self._tower_matrices), default=0)

    def token_flops(self, parameters: ParameterTable) -> int:
        """Return the FLOPs for each token of an image, forward and backward. `parameters` says what trains."""
        trained = [name for name, spec in parameters.items() if spec.trains and self.owns(name)]
        has_backward = any(name not in self.projector for name in trained)
        in_full = any(name in self.table and name not in self.projector for name in trained)
        products = sum(spec.size for spec in self._tower_matrices) * (1 + has_backward + in_full)
        attention = 2 * self.patches_in_view * self._width * self._layers * (1 + 2 * has_backward)
        projector = sum(self.table[name].size for name in self.projector) * (1 + 2 * bool(trained))
        return round(2 * (self.patches_per_token * (products + attention) + projector))

    def activation_values(self, tokens: int) -> float:
        """Return the most values that the tower holds for a micro-batch, if all of its `tokens` are of images.

        A layer has about two values for each output of its matrices. A frozen tower holds one layer's at a time.
        """
        of_a_patch = 2 * sum(spec.shape[0] for spec in self._tower_matrices)
        of_all_layers = tokens * self.patches_per_token * of_a_patch
        return of_all_layers if self.trains == "all" else of_all_layers / self._layers
