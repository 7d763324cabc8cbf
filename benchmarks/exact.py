"""What `train.exact` costs: tokens/s and peak memory of the benchmark model at DP2, in turns with the default.

python -m benchmarks.exact
"""

import contextlib
import os
import statistics
import tempfile

from benchmarks.turns import packtrain_train, race, spread
from benchmarks.workload import workload


def main():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        recipes = {name: workload(scratch).override({"train.exact": name == "exact"}) for name in ("default", "exact")}
        both = [stack.enter_context(packtrain_train(name, recipe, scratch)) for name, recipe in recipes.items()]
        rates = race(both, 1, 3)
        for each in both:
            memory = each.records()[-1]["peak_memory_bytes"]
            print(f"{each.name}: {spread(rates[each.name])} tokens/s, {memory / 2**30:.2f} GiB")
        print(f"{statistics.median(rates['exact']) / statistics.median(rates['default']):.3f}x the default's tokens/s")


if __name__ == "__main__":
    main()
