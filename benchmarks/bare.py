"""A recipe's ranks without Ray, a driver, a log or snapshots. Prints each iteration's record as JSON.

python -m benchmarks.bare RECIPE
"""

import json
import sys

from packtrain import Recipe
from tests.support.bare import Bare

if __name__ == "__main__":
    Bare().train(Recipe.load(sys.argv[1]), each=lambda record: print(json.dumps(record), flush=True))
