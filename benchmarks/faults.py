"""The stall after each kind of event, beside a stock Ray Train script on the same model and the same nodes.

    python -m benchmarks.faults

A stall runs from the end of the last iteration before the event to the start of the first one after it.
Iterations that must be repeated come on top, and are counted apart.
"""

import signal
import statistics
import tempfile
import time
from pathlib import Path

from packtrain import Recipe, Run
from tests.support.cluster import Cluster, Driver, kill

DRAIN_NOTICE = 15  # seconds until the node is taken away
PATIENCE = 45  # seconds that stock is given to notice a stopped rank


def measure_stall(present_run, act, replicas):
    """Act in the middle of an iteration. Return the stall, and the number of iterations that are repeated."""
    time.sleep(0.5 * present_run().advance(3)["iteration_ms"] / 1000)
    since, seen = time.time(), {}
    act()
    run = present_run()

    def restarted():
        seen.update({record["time"]: record for record in run.metrics()})  # a rollback takes lines away
        return next((e for e in run.events("layout", since) if len(e["ranks"]) == replicas), None)

    layout = run.until(restarted, "restart", 300)
    run.advance(1, dp=replicas)
    records = run.metrics()
    after = next(record for record in records if record["time"] > layout["time"])
    seen |= {record["time"]: record for record in records}
    before = seen[max(moment for moment in seen if moment < layout["time"])]
    return after["time"] - after["iteration_ms"] / 1000 - before["time"], before["iteration"] + 1 - after["iteration"]


class Trial:
    def __init__(self, stock, cluster, scratch):
        self.stock, self.cluster, self.scratch, self.results = stock, cluster, scratch, {}
        overrides = {
            "parallel": {"data": [1, 3]},
            "train.iterations": 100_000,
            "data.validation": 0,
            "batch.global_size": 256,
            "checkpoint.every": 20,
            "run.dir": Path(scratch) / "run",
        }
        self.recipe = Recipe.load("quickstart", overrides)
        self.start()

    def start(self):
        command = ("-m", "benchmarks.stock_ray_train") if self.stock else ("-m", "packtrain", "train")
        self.run = Driver(self.recipe, self.scratch, self.cluster.environment, command=command)

    def measure(self, name, act, replicas):
        self.results[name] = stall, _ = measure_stall(lambda: self.run, act, replicas)
        print(
            f"{'stock' if self.stock else 'packtrain'}, {name}: {stall:.1f} s, {self.results[name][1]} repeated",
            flush=True,
        )

    def drain(self):
        node = self.run.ranks()[-1]["node"]
        self.cluster.drain(node, DRAIN_NOTICE)
        time.sleep(DRAIN_NOTICE)
        self.cluster.kill(node)

    def stop_and_continue(self):
        self.run.process.send_signal(signal.SIGINT)
        self.run.wait()
        self.start()

    def freeze(self):
        kill(self.run.ranks()[-1]["pid"], signal.SIGSTOP)

    def go(self):
        self.run.until(lambda: len(self.run.metrics()) >= 22, "a checkpoint")
        self.seconds = statistics.median(record["iteration_ms"] for record in self.run.metrics()) / 1000
        self.measure("rank killed", lambda: kill(self.run.ranks()[-1]["pid"]), 2)
        self.measure("node joins", lambda: self.cluster.add(1), 3)
        if not self.stock:  # stock resizes only when nodes come or go
            self.measure("resize", lambda: Run(self.recipe.run.dir).resize(2), 2)
            Run(self.recipe.run.dir).resize(3)
            self.run.advance(1, dp=3)
        self.measure("drain", self.drain, 2)
        self.measure("stop and continue", self.stop_and_continue, 2)
        if not self.stock:
            self.measure("rank stopped", self.freeze, 2)
        self.measure("node killed", lambda: self.cluster.kill(self.run.ranks()[-1]["node"]), 1)
        if self.stock:
            self.run.advance(1)
            since = time.time()
            self.freeze()
            time.sleep(PATIENCE)
            assert not self.run.events("layout", since), "stock has learnt to recover; measure it as the others"
            self.results["rank stopped"] = None


def main():
    trials = []
    for stock in (False, True):
        with tempfile.TemporaryDirectory() as scratch, Cluster() as cluster:
            cluster.add(1, 2)
            trial = Trial(stock, cluster, scratch)
            try:
                trial.go()
            finally:
                trial.run.process.kill()
            trials.append(trial)
    ours, stock = trials
    print(f"\nAn iteration takes {ours.seconds:.2f} s, and {stock.seconds:.2f} s in stock.\n")
    print("| event | stall | repeated | stock's stall | stock's repeated | ratio |\n|---|---|---|---|---|---|")
    for name, (stall, repeated) in ours.results.items():
        theirs = stock.results["node joins" if name == "resize" else name]
        rest = f"{theirs[0]:.1f} s | {theirs[1]} | {stall / theirs[0]:.2f}x" if theirs else f"over {PATIENCE} s | |"
        print(f"| {name} | {stall:.1f} s | {repeated} | {rest} |")


if __name__ == "__main__":
    main()
