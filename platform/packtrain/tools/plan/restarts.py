"""A recipe whose phases change the layout, as one recipe for each layout."""

from __future__ import annotations

import itertools

from packtrain.recipe.phases import LAYOUT_KEYS, LENGTH_KEYS
from packtrain.recipe.recipe import Recipe
from packtrain.tools.plan.layouts import reached_phases


def by_layout(recipe: Recipe) -> dict[int, Recipe]:
    """Return a recipe for each layout, by the layout's first iteration. Each counts its own iterations from 1."""
    phases, iterations = reached_phases(recipe)
    starts = [1, *(each.start for each in recipe.phases if each.start in phases and each.set.keys() & LAYOUT_KEYS)]
    if len(starts) == 1:
        return {1: recipe}
    recipes = {}
    for start, stop in itertools.pairwise([*dict.fromkeys(starts), iterations and iterations + 1]):
        assert start is not None
        within = (each for each in recipe.phases if start < each.start and (not stop or each.start < stop))
        shifted = [
            {"start": each.start - start + 1, "set": changes}
            for each in within
            if (changes := {key: value for key, value in each.set.items() if not (stop and key in LENGTH_KEYS)})
        ]
        recipes[start] = phases[start].override(
            {"phases": shifted} | ({"train.iterations": stop - start} if stop else {})
        )
    return recipes


def in_its_phase(recipe: Recipe, start: int, overrides: list[str]) -> list[str]:
    """Rewrite overrides so that they apply to the phase that begins with this iteration."""
    number = next((number for number, each in enumerate(recipe.phases) if each.start == start), None)
    return overrides if number is None else [f"phases.{number}.set.{each}" for each in overrides]
