"""The model that a run distils: its config and its files."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packtrain.errors import InputError
from packtrain.model.files import VOCABULARIES, local_folder, pinned_revisions, weights_digest, weights_folder
from packtrain.model.trained import scoring_config
from packtrain.recipe.learning import DEFAULT_TOP_K
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Model
from packtrain_models.config import ModelConfig


@contextmanager
def _under_its_own_key() -> Iterator[None]:
    """The functions that find a model take it for the recipe's `model`."""
    try:
        yield
    except InputError as error:
        text = str(error).removeprefix("model.source: ")
        raise type(error)(f"objective.teacher: {text}") from None


@dataclass(frozen=True)
class Teacher:
    model: Model
    config: ModelConfig
    vocab_size: int  # the ids that both models have; either may have spare rows beyond its tokenizer's
    top_k: int

    @classmethod
    def of(cls, recipe: Recipe, student: ModelConfig) -> Teacher | None:
        if (model := recipe.teacher) is None:
            return None
        with _under_its_own_key():
            config = scoring_config(model, max(each.data.seq_len for each in recipe.by_phase().values()))
        vocab_size = min(config.vocab_size, student.vocab_size)
        return cls(model, config, vocab_size, min(recipe.objective.top_k or DEFAULT_TOP_K, vocab_size))

    @functools.cached_property
    def weights(self) -> Path:
        with _under_its_own_key():
            folder = weights_folder(self.model, self.config)
        assert folder is not None
        return folder

    @functools.cached_property
    def digest(self) -> str:
        return weights_digest(self.weights, whole=True)

    @property
    def tokenizer_folder(self) -> Path | None:
        folder = local_folder("objective.teacher", self.model.source or "", self.model.revision, "files")
        return folder if any((folder / file).exists() for file in VOCABULARIES) else None


def pinned_teacher(model: Model, earlier: Model | None) -> dict[str, str]:
    """Overrides that hold it to the commit or the checkpoint of the run's earlier start, or else to today's."""
    with _under_its_own_key():
        pins = pinned_revisions(model, lambda: earlier)
    keys = {"model.source": "objective.teacher", "model.revision": "objective.revision"}
    return {keys[key]: value for key, value in pins.items()}
