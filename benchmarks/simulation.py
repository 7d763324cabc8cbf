"""The real controller under simulated faults, at up to 512 ranks. It fails an assertion, or prints what happened.

python -m benchmarks.simulation [--faults 100000] [--seed 0]
"""

import argparse
import json

from tests.support.simulator.trial import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; a failure names its own")
    options = parser.parse_args()
    print(json.dumps(simulate(options.faults, options.seed), indent=2, sort_keys=True))


if __name__ == "__main__":
    main()
