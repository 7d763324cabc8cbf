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
_MOST_RANKS = 7  # of both layouts together, unless a context size of 3 needs more


def exact_pairs(seed=0):
    """Yield pairs of exact draws that differ only in features of `FREE`, and in at least one that divides the model.

    The first keeps the generator's layout unless that has too many ranks. Only every third pair keeps its context size.
    """
    generator = random.Random(seed)

    def at_another_layout(draw):
        return draw | {name: generator.choice(FEATURES[name]) for name in FREE}

    for number, draw in enumerate(covering.draws(seed)):
        # `auto` is settled by a run's first layout, and so would differ between the two runs.
        micro_size = 2 if draw["micro_size"] == "auto" else draw["micro_size"]
        first = draw | {"exact": True, "compile": False, "change": None, "micro_size": micro_size}
        first |= {"context": 1} if number % 3 else {}
        most = max(_MOST_RANKS, 3 * first["context"])
        while covering.broken_rules(first) or _ranks(first) + first["context"] > most:
            first = at_another_layout(first)
        second = first
        while covering.broken_rules(second) or _ranks(first) + _ranks(second) > most or not _differ(first, second):
            second = at_another_layout(first)
        leaves = math.lcm(first["tensor"], second["tensor"], 6 if draw["exact_tensor"] == 6 else 1)
        if leaves <= 4 and FAMILIES[draw["family"]].is_native:
            leaves *= generator.choice((1, 2))
        yield first | {"exact_tensor": leaves}, second | {"exact_tensor": leaves}


def _ranks(draw):
    return math.prod(draw[axis] for axis in AXES)


def _differ(first, second):
    return any(first[name] != second[name] for name in ("tensor", "pipeline", "expert", "zero"))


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
