"""What the platform costs on top of its ranks: Ray and metrics, snapshots, checkpoints, and starting up.

    python -m benchmarks.overhead [--iterations 8]

A shared machine's speed drifts by more than these costs, so each is given in two ways: as tokens/s from runs that
take turns, and as the CPU time that it uses, counted directly, in proportion to the time that the cores had.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.workload import spread, workload
from packtrain.storage import Place
from tests.support.bare import Bare
from tests.support.cluster import Cluster, Driver, descendants, title

CORES = 2
CHECKPOINT_EVERY = 500  # the default


def cpu_beside_training(driver):
    """CPU seconds so far of everything but the ranks' computing: all other processes, and the ranks' Python threads."""
    ranks, seconds = {rank["pid"] for rank in driver.ranks()}, {}
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            if process.pid not in ranks:
                seconds[process.pid] = sum(process.cpu_times()[:2])
                continue
            for thread in process.threads():
                name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text()
                if thread.id != process.pid and "gloo" not in name:
                    seconds[thread.id] = thread.user_time + thread.system_time
    return seconds


def quietly_until(driver, iterations):
    while len(driver.metrics()) < iterations:
        assert driver.process.poll() is None, driver.log.read_text()
        time.sleep(0.25)


def measure(recipe, scratch, environment, iterations, skip):
    """Each timed iteration's tokens/s, and the share of the cores that went beside training."""
    with Driver(recipe.override({"train.iterations": 1000}), scratch, environment) as driver:
        quietly_until(driver, skip)
        before, started = cpu_beside_training(driver), time.time()
        quietly_until(driver, skip + iterations)
        after, elapsed = cpu_beside_training(driver), time.time() - started
        records = driver.metrics()[skip:]
        guardians = [process for process in descendants(driver.process.pid) if "local_node" in title(process)]
    psutil.wait_procs(guardians, timeout=10)
    Place.of(recipe.run.dir).remove()
    used = sum(seconds - before.get(key, 0) for key, seconds in after.items())
    return [record["tokens_per_s"] for record in records], used / (CORES * elapsed)


def time_to_first_iteration(recipe, scratch, command):
    with Driver(recipe, scratch, command=command) as driver:
        quietly_until(driver, 1)
        seconds = driver.metrics()[0]["time"] - driver.started
        assert driver.wait() == 0, driver.log.read_text()
    Place.of(recipe.run.dir).remove()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=8, help="timed, for each setting")
    count = parser.parse_args().iterations
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as scratch:
        recipe, bare, rates, shares = workload(scratch), Bare(), {}, {}
        plain = recipe.override({"checkpoint.snapshot_budget": 0})

        def turn(name, recipe, environment, iterations, skip):
            speeds, share = measure(recipe, scratch, environment, iterations, skip)
            rates.setdefault(name, []).extend(speeds)
            shares.setdefault(name, []).append(share)
            print(name, spread(speeds), f"{share:.2%}", flush=True)

        for _ in range(2):
            alone = bare.train(recipe.override({"train.iterations": 1 + count // 2, "run.dir": Path(scratch) / "bare"}))
            rates.setdefault("bare ranks", []).extend(alone["tokens_per_s"][1:])
            turn("with Ray, no snapshots", plain, {}, count // 2, 1)
        turn("defaults", recipe, {}, count // 2, 3)  # the first two snapshots also pay for their pages
        with Cluster() as cluster:
            cluster.add(1, 2)
            turn("defaults, two nodes", recipe, cluster.environment, count, 3)
        turn("a checkpoint every iteration", recipe.override({"checkpoint.every": 1}), {}, count // 4, 3)
        print("\n| setting | tokens/s | CPU beside training |\n|---|---|---|")
        for name, speeds in rates.items():
            print(f"| {name} | {spread(speeds)} | {statistics.mean(shares.get(name, [0])):.2%} |")
        extra = shares["a checkpoint every iteration"][0] - shares["defaults"][0]
        print(f"\nA checkpoint every {CHECKPOINT_EVERY} iterations adds {extra / CHECKPOINT_EVERY:.3%}.")

        brief = recipe.override({"train.iterations": 1, "batch.global_size": 2})
        commands = {"packtrain train": ("-m", "packtrain", "train"), "bare script": ("-m", "benchmarks.stock_startup")}
        times = [[time_to_first_iteration(brief, scratch, command) for command in commands.values()] for _ in range(2)]
        ours, theirs = zip(*times, strict=True)
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"First iteration after {spread(ours, 1)} s; Ray Train + DeepSpeed {spread(theirs, 1)} s; {ratio:.2f}x")


if __name__ == "__main__":
    main()
