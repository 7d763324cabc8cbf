"""Muon beside AdamW: what its step costs, and how many tokens it needs.

    python -m benchmarks.optimizers [cost] [tokens]

`cost` has both take turns on the benchmark model at DP2, in one iteration of 64 samples after a short one. `tokens`
trains the `quickstart` model from scratch with each optimiser at three rates. Muon's best rate is then trained on
shorter schedules, each with its whole decay, to find the first that ends at or below AdamW's best validation loss.
"""

import contextlib
import functools
import os
import sys
import tempfile

from benchmarks.turns import bare_ranks, race
from benchmarks.workload import workload
from packtrain import Recipe
from tests.support.bare import Bare

ITERATIONS = 300
RATES = 1e-3, 3e-3, 1e-2
SHARES = 0.5, 0.6, 0.75, 0.9


def cost(scratch):
    recipe = workload(scratch, global_size=2).override({"phases": [{"start": 2, "set": {"batch.global_size": 64}}]})
    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(bare_ranks(kind, recipe.override({"optim.kind": kind}), scratch))
            for kind in ("adamw", "muon")
        ]
        rates = race(both, 1, 1)
    for each in both:
        memory = each.records()[1]["peak_memory_bytes"] / 2**30
        print(f"{each.name}: {rates[each.name][0]:.0f} tokens/s, and a rank peaks at {memory:.2f} GiB")
    print(f"Muon costs {1 - rates['muon'][0] / rates['adamw'][0]:.1%} of the tokens/s", flush=True)


def tokens(scratch):
    ranks = Bare()

    def last_loss(kind, rate, iterations=ITERATIONS):
        settings = {"optim.kind": kind, "optim.lr": rate, "parallel": {"data": 2}, "checkpoint.every": 0}
        settings |= {"train.iterations": iterations, "train.validate_every": iterations}
        recipe = Recipe.load("quickstart", settings | {"run.dir": f"{scratch}/{kind}-{rate}-{iterations}"})
        loss = ranks.train(recipe).records[-1]["validation_loss"]
        print(f"| {kind} | {rate} | {iterations} | {loss:.4f} |", flush=True)
        return loss

    with contextlib.closing(ranks.server):
        print("| optimiser | rate | iterations | validation loss |")
        target = min(last_loss("adamw", rate) for rate in RATES)
        best = min(RATES, key=functools.partial(last_loss, "muon"))
        enough = next((each for each in SHARES if last_loss("muon", best, round(each * ITERATIONS)) <= target), None)
    print(f"Muon reaches {target:.4f} with {enough or f'more than {SHARES[-1]}'} times the tokens")


if __name__ == "__main__":
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for case in sys.argv[1:] or ("cost", "tokens"):
        with tempfile.TemporaryDirectory() as folder:
            {"cost": cost, "tokens": tokens}[case](folder)
