"""Seeded sequences of commands, without ranks, against a plain model of what their user meant.

    python -m benchmarks.sequences [--first-seed 0] [--count 10000] [--commands 5]

It prints the first sequences that go wrong in each way. Set TMPDIR=/dev/shm to spare it the waits for the disk.
"""

import argparse
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.support.sequences import Sequences


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--commands", type=int, default=5)
    options, happened, failures = parser.parse_args(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PACKTRAIN_CACHE"] = f"{scratch}/cache"
        sequences = Sequences(Path(scratch))
        for seed in range(options.first_seed, options.first_seed + options.count):
            try:
                happened += sequences.run(seed, options.commands)
            except Exception as error:
                failures[kind := str(error)[:80]] += 1
                if failures[kind] <= 3:
                    traceback.print_exception(error, limit=0 if isinstance(error, AssertionError) else None)
    print(f"{options.count:,} sequences of {options.commands} commands: {dict(happened)}")
    sys.exit(f"failed: {dict(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
