"""`optim.groups`: which tensors get which scale of the rate, and which weight decay."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain.errors import InputError
from packtrain.recipe.learning import Group
from packtrain.recipe.recipe import Recipe
from packtrain_models.adapters import matches, tensors_matching
from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError


def group_of(name: str, groups: Sequence[Group]) -> Group | None:
    return next((group for group in groups if any(matches(name, glob) for glob in group.match)), None)


def check_groups(recipe: Recipe, config: ModelConfig) -> None:
    """Refuse a glob of `optim.groups` that decides the settings of no tensor, in any phase."""
    first_starts = {each.optim.groups: start for start, each in reversed(list(recipe.by_phase().items()))}
    for groups, start in first_starts.items():
        when = f"in the phase from iteration {start}, " * (start > 1)
        for number, group in enumerate(groups):
            for glob in group.match:
                if problem := _problem(config, glob, groups[:number]):
                    raise InputError(f"{when}optim.groups.{number}.match: {problem}")


def groups_that_apply(recipe: Recipe, config: ModelConfig) -> list[Group]:
    """Return the recipe's `optim.groups` for another model, without the globs that match none of its tensors."""
    groups: list[Group] = []
    for group in recipe.optim.groups:
        if globs := tuple(glob for glob in group.match if not _problem(config, glob, groups)):
            groups.append(group.model_copy(update={"match": globs}))
    return groups


def _problem(config: ModelConfig, glob: str, earlier: Sequence[Group]) -> str | None:
    try:
        trained = [name for name in tensors_matching(config, glob) if config.parameters[name].trains]
    except ModelError as error:
        return str(error)
    if not trained:
        return f"{glob} matches only frozen tensors; remove it, or let them train"
    if all(group_of(name, earlier) for name in trained):
        return f"all that {glob} matches belongs to an earlier group, and the first match counts; move it up"
    return None
