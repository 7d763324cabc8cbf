"""How long `packtrain report` and a browser take over a run of a million iterations.

python -m benchmarks.report
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import browser
from tests.support.made_up import record, run_folder

ITERATIONS = 1_000_000


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, page = run_folder(Path(scratch) / "run", []), f"{scratch}/report.html"
        fields = {key: value for key, value in record(1).items() if key not in ("iteration", "loss")}
        with open(f"{folder}/metrics.jsonl", "w") as file:
            rest = json.dumps(fields)[1:]
            for n in range(1, ITERATIONS + 1):
                file.write(f'{{"iteration": {n}, "loss": {2 + 9 / n**0.3 + random.random() / 9}, {rest}\n')
        started = time.time()
        subprocess.run([sys.executable, "-m", "packtrain", "report", folder, "--out", page], check=True)
        writing = time.time() - started
        with browser.page() as tab:
            started = time.time()
            tab.goto(f"file://{page}")
            tab.locator("#peak_memory_bytes .bars path").first.wait_for()
            drawing = time.time() - started
        sizes = os.path.getsize(f"{folder}/metrics.jsonl") / 1e6, os.path.getsize(page) / 1e6
    print(
        f"{sizes[0]:.0f} MB of metrics: {writing:.1f} s to write a page of {sizes[1]:.1f} MB, {drawing:.1f} s to draw"
    )


if __name__ == "__main__":
    main()
