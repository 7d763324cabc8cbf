"""How even each way of balancing leaves the experts' load, when the `tiny-moe` recipe is trained from scratch.

    python -m benchmarks.balancing [KEY=VALUE...]

The figures are means over the last 20 iterations, each of 2,048 tokens. It fails if a way other than `none` leaves the
busiest expert with 1.5 times the mean load or more.
"""

import contextlib
import statistics
import sys
import tempfile

from packtrain import Recipe
from tests.support.bare import Bare

WEIGHTS = {"none": None, "sample": 0.01, "global": 0.01, "bias": 0.01}


def main():
    ranks, uneven = Bare(), []
    print("| `moe.balance` | weight | busiest expert | idle experts | validation loss |")
    with contextlib.closing(ranks.server), tempfile.TemporaryDirectory() as scratch:
        for balance, weight in WEIGHTS.items():
            settings = {"moe": {"balance": balance, "balance_weight": weight}, "run.dir": f"{scratch}/{balance}"}
            settings["moe.accept_export_without_bias"] = True
            result = ranks.train(Recipe.load("tiny-moe", settings).override(sys.argv[1:]))
            load, idle = (statistics.mean(result[key][-20:]) for key in ("max_expert_load", "idle_experts"))
            loss = result.records[-1]["validation_loss"]
            print(f"| `{balance}` | {weight or ''} | {load:.2f}x | {idle:.1f} | {loss:.3f} |", flush=True)
            uneven += [balance] if weight and load >= 1.5 else []
    sys.exit(f"{', '.join(uneven)} left the load uneven" if uneven else 0)


if __name__ == "__main__":
    main()
