"""The memory estimate beside the trace, on seeded random combinations of every feature that bears on memory.

    python -m benchmarks.estimates [--first-seed 3000] [--count 200] [--families KIND]

It fails if an estimate is over 5% off, if the host waits for the device more than once in an iteration, or if the
collectives or the streams show a problem. The models have real widths and 4 to 8 layers, so that what comes and goes
in a layer or in the loss weighs far more than it does at full depth.
"""

import argparse
import contextlib
import functools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from packtrain.layout.memory import ESTIMATE_ERROR
from packtrain.node.fork_server import ForkServer
from packtrain.node.host import allowed_threads
from tests.support.combinations import (
    EXPERTS,
    FOUR_BITS,
    GEMMA_3,
    LEARNING,
    LLAMA_FAMILIES,
    LONG_SAMPLES,
    NEWER_FAMILIES,
    OTHER_FAMILIES,
    combination,
    waits_beside_the_experts,
)

DRAWN_FROM = {
    "llama": {"families": LLAMA_FAMILIES},
    "newer": {"families": (GEMMA_3, *NEWER_FAMILIES)},
    "sparse": EXPERTS,
    "nf4": FOUR_BITS,
    "learning": LEARNING,
    "long": LONG_SAMPLES,
    "transformers": {"families": OTHER_FAMILIES, "tensor": (1,), "pipeline": (1,)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=3000)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--families", choices=DRAWN_FROM, default="llama")
    options = parser.parse_args()
    drawn = functools.partial(combination, **DRAWN_FROM[options.families])
    seeds, errors, failures = range(options.first_seed, options.first_seed + options.count), [], 0
    with contextlib.closing(ForkServer("cpu")) as server, ThreadPoolExecutor(allowed_threads()) as threads:
        for seed, trace in zip(seeds, threads.map(lambda seed: drawn(seed).trace(server), seeds), strict=True):
            errors.append(trace["estimated_bytes"] / trace["peak_bytes"] - 1)
            print(f"{seed}: {trace['peak_bytes']} bytes on rank {trace['rank']}, {errors[-1]:+.1%}", file=sys.stderr)
            if abs(errors[-1]) > ESTIMATE_ERROR or trace["problems"] or waits_beside_the_experts(trace) != 1:
                failures += 1
                print(f"seed {seed}: {errors[-1]:+.1%}, {trace['host_waits']} waits, {trace['problems']}")
                print(f"  {drawn(seed)}", flush=True)
    typical = statistics.median(map(abs, errors))
    print(
        f"{len(errors)} combinations: errors from {min(errors):+.1%} to {max(errors):+.1%}, median size {typical:.1%}"
    )
    sys.exit(f"{failures} of them failed" if failures else 0)


if __name__ == "__main__":
    main()
