"""The real controller under simulated faults, at up to 512 ranks. It fails an assertion, or prints what happened.

python -m benchmarks.simulation [--faults 100000] [--seed 0] [--loop] [--experts]
"""

import argparse
import json

from tests.support.simulator.trial import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; a failure names its own")
    parser.add_argument("--loop", action="store_true", help="with the waits and calls of the user's own loop")
    parser.add_argument("--experts", action="store_true", help="with replicas that share experts, and come in pairs")
    options = parser.parse_args()
    counts = simulate(options.faults, options.seed, options.experts, options.loop)
    print(json.dumps(counts, indent=2, sort_keys=True))


if __name__ == "__main__":
    main()
