"""Planning an elastic run. Fewer replicas share ZeRO's state among fewer ranks, so its smallest size must fit too."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from typing import Any

from packtrain.layout.ranks import Layout
from packtrain.recipe.layout import Parallel
from packtrain.recipe.recipe import Recipe

Prediction = dict[str, Any]
AtASize = Callable[[int], Prediction]  # predicts one layout and its settings at a number of replicas


def _fewest_that_fit(at_a_size: AtASize, fewest: int, layout: Layout, verdict: str) -> int | None:
    """Return the fewest replicas, from `fewest` up to the layout's, for which the prediction has this verdict."""
    sizes = range(fewest, layout.data + 1, layout.expert)
    if at_a_size(fewest)[verdict]:
        return fewest
    found = bisect.bisect_left(sizes, True, 1, key=lambda replicas: at_a_size(replicas)[verdict])
    return sizes[found] if found < len(sizes) else None


def _most_host_memory(*sizes: Prediction) -> Prediction:
    """Return the host memory of the size that needs the most.

    Fewer replicas put more of the offloaded state and of the snapshots on each node.
    """
    known = [each["host_bytes"] for each in sizes if each["host_bytes"]]
    return {"host_bytes": max(known, key=lambda needs: needs["with_snapshots"], default=None)}


def with_its_smallest_size(largest: Prediction, at_a_size: AtASize, parallel: Parallel, layout: Layout) -> Prediction:
    """Add the smallest size to the prediction for the recipe's own layout, which fits only if that does."""
    fewest, most = parallel.replicas
    if fewest >= layout.data:
        return largest
    smallest = at_a_size(fewest)
    verdicts = {key: largest[key] and smallest[key] for key in ("fits", "surely_fits_the_devices", "recommendable")}
    fitting = _fewest_that_fit(at_a_size, fewest, layout, "fits")
    sizes = {"smallest": smallest, "fitting_replicas": fitting and [fitting, most]}
    return largest | verdicts | sizes | _most_host_memory(largest, smallest)


def with_a_range(prediction: Prediction, at_a_size: AtASize, recipe: Recipe, layout: Layout) -> Prediction:
    """Give a layout that is suggested for an elastic recipe a range of replicas, every size of which surely fits.

    The range spans the same numbers of devices as the recipe's, as far as it can.
    """
    if len(set(recipe.parallel.replicas)) == 1:
        return prediction
    least_devices, most_devices = (Layout.of(recipe.parallel, each).world_size for each in recipe.parallel.replicas)
    step = layout.world_size // layout.data * layout.expert  # the devices that join or leave together
    wanted = min(max(least_devices // step, 1) * layout.expert, layout.data)
    at_a_size = functools.cache(at_a_size)
    fewest = _fewest_that_fit(at_a_size, wanted, layout, "recommendable") or layout.data
    most = max(most_devices // step * layout.expert, layout.data)
    overrides = [
        f"parallel.data=[{fewest},{most}]" if each.startswith("parallel.data=") else each
        for each in prediction["overrides"]
    ]
    devices = fewest // layout.expert * step
    return prediction | {
        **_most_host_memory(prediction, at_a_size(fewest)),
        "overrides": overrides,
        "replicas": [fewest, most],
        "fewest_devices": devices,
        "shrinks_as_asked": devices <= least_devices,
    }


def elasticity_rank(prediction: Prediction) -> int:
    """Return 0 for a layout that shrinks as far as the recipe asks, 1 if it shrinks less, and 2 if it cannot."""
    if prediction.get("shrinks_as_asked", True):
        return 0
    return 1 if prediction["replicas"][0] < prediction["settings"]["parallel.data"] else 2
