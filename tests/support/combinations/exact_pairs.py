"""Each draw as an exact run at two layouts: its own, and a second one that is drawn for it."""

import math
import random

from tests.support.combinations import covering
from tests.support.combinations.cases import training_case
from tests.support.combinations.families import FAMILIES
from tests.support.combinations.features import AXES, FEATURES

# The features that must not change an exact run's bits. The context size may, so both layouts have the draw's.
FREE = (
    *("tensor", "pipeline", "data", "expert", "zero", "sequence", "schedule"),
    *("recompute", "offload", "offload_activations"),
)
_MOST_RANKS_IN_THE_SECOND = 3  # for each rank of the context axis


def exact_pairs(seed=0):
    """Yield pairs of exact draws that differ only in features of `FREE`, and in at least one that divides the model."""
    generator = random.Random(seed)
    for draw in covering.draws(seed):
        # `auto` is settled by a run's first layout, and so would differ between the two runs.
        micro_size = 2 if draw["micro_size"] == "auto" else draw["micro_size"]
        first = draw | {"exact": True, "compile": False, "change": None, "micro_size": micro_size}
        second = first
        while not _is_another_layout(second, first):
            second = first | {name: generator.choice(FEATURES[name]) for name in FREE}
        leaves = math.lcm(first["tensor"], second["tensor"], 6 if draw["exact_tensor"] == 6 else 1)
        if leaves <= 4 and FAMILIES[draw["family"]].is_native:
            leaves *= generator.choice((1, 2))
        yield first | {"exact_tensor": leaves}, second | {"exact_tensor": leaves}


def _is_another_layout(second, first):
    differs = any(second[name] != first[name] for name in ("tensor", "pipeline", "expert", "zero"))
    is_small = math.prod(second[axis] for axis in AXES if axis != "context") <= _MOST_RANKS_IN_THE_SECOND
    return differs and is_small and not covering.broken_rules(second)


def cases_of(pair, workspace):
    """Write the pair as two cases with one global batch and one teacher. The precision is bf16 unless it is drawn."""
    cases = [training_case(draw, workspace) for draw in pair]
    global_size = max(case.recipe["batch"]["global_size"] for case in cases)
    objective = cases[pair[1]["expert"] > 1].recipe["objective"]
    precision = "bf16" if pair[0]["precision"] == "auto" else pair[0]["precision"]
    if pair[0]["work"] == "in tiles as on a GPU" and FAMILIES[pair[0]["family"]].routed:
        precision = "fp32"  # its experts add 16-bit products into fp32 by a kernel that a CPU lacks
    for case in cases:
        case.recipe["batch"]["global_size"] = global_size
        case.recipe["objective"] = objective
        case.recipe["train"] |= {"iterations": 2, "digest_every": 1, "precision": precision}
    return cases
