"""The second model that an objective has as its scorer: its config and its files."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packtrain.errors import InputError
from packtrain.model.files import VOCABULARIES, local_folder, weights_digest, weights_folder
from packtrain.model.trained import scoring_config
from packtrain.recipe.inputs import INITIAL_WEIGHTS, TEACHER
from packtrain.recipe.model import Model
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig, common_prefix_limit


@contextmanager
def _errors_under_its_key() -> Iterator[None]:
    """Name `objective.teacher` in the errors of functions that take any model for the recipe's `model.source`."""
    try:
        yield
    except InputError as error:
        text = str(error).removeprefix(f"{INITIAL_WEIGHTS}: ")
        raise type(error)(f"{TEACHER}: {text}") from None


@dataclass(frozen=True)
class Teacher:
    """The model that `objective.teacher` names. Its weights are fetched only when they are first asked for."""

    model: Model
    config: ModelConfig

    @classmethod
    def of(cls, recipe: Recipe) -> Teacher | None:
        """Return the recipe's teacher, or None if it names none."""
        if not recipe.objective.teacher:
            return None
        model = Model(source=recipe.objective.teacher, revision=recipe.objective.revision)
        with _errors_under_its_key():
            return cls(model, scoring_config(model, max(phase.data.seq_len for phase in recipe.by_phase().values())))

    @functools.cached_property
    def weights(self) -> Path:
        """The local folder of the teacher's weights."""
        with _errors_under_its_key():
            folder = weights_folder(self.model, self.config)
        assert folder is not None
        return folder

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all bytes of the teacher's weights."""
        return weights_digest(self.weights, whole=True)

    @property
    def tokenizer_folder(self) -> Path | None:
        """The local folder of the teacher's tokenizer, or None if it has none."""
        folder = local_folder(TEACHER, self.model.source or "", self.model.revision, "files")
        return folder if any((folder / file).exists() for file in VOCABULARIES) else None


def prefix_limit_of(recipe: Recipe, config: ModelConfig) -> int | None:
    """Return the `ModelConfig.prefix_limit` that holds both for the trained model and for any teacher."""
    teacher = Teacher.of(recipe)
    return common_prefix_limit([config, teacher.config] if teacher else [config])
