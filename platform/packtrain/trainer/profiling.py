"""A trace of the iterations and ranks that the recipe's `profile` section names."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

from torch.profiler import profile

from packtrain.node.link import Link
from packtrain.recipe.recipe import Recipe
from packtrain.storage.location import Location


@contextlib.contextmanager
def traced(recipe: Recipe, iteration: int, rank: int, link: Link) -> Iterator[None]:
    """Profile the code within the context and store its trace, if the recipe names this iteration and this rank."""
    if iteration not in recipe.profile.iterations or rank not in recipe.profile.ranks:
        yield
        return
    link.activity = "profiling"
    with profile(record_shapes=True) as profiler:
        yield
    target = Location.of(recipe.run.dir or "") / "profiles" / f"iteration-{iteration}-rank-{rank}.json"
    with tempfile.TemporaryDirectory() as scratch:
        profiler.export_chrome_trace(f"{scratch}/trace.json")
        (Location.of(scratch) / "trace.json").copy_to(target)
