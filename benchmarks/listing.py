"""`packtrain list` over 1,000 runs, a tenth of them with a dead driver, beside only reading their `run.json` files.

python -m benchmarks.listing
"""

import json
import statistics
import tempfile
import timeit
from pathlib import Path

from packtrain.tools.listing import list_runs

RUNS = 1000
SUMMARY = Path(__file__).parents[1] / "tests/released/1e8d51e/run/run.json"


def main():
    summary = json.loads(SUMMARY.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(RUNS):
            (folder := Path(scratch, str(number))).mkdir()
            state = "finished" if number % 10 else "running"
            (folder / "run.json").write_text(json.dumps(summary | {"state": state, "started": number}))
        assert [run["state"] for run in list_runs(scratch)].count("interrupted") == RUNS // 10
        contenders = (
            lambda: list_runs(scratch),
            lambda: [json.loads(path.read_bytes()) for path in Path(scratch).glob("*/run.json")],
        )
        rounds = [[timeit.timeit(each, number=1) for each in contenders] for _ in range(9)]
    ours, reading = map(statistics.median, zip(*rounds, strict=True))
    print(f"list {1000 * ours:.0f} ms; reading {1000 * reading:.0f} ms; {ours / reading:.2f}x")


if __name__ == "__main__":
    main()
