"""What the records of 512 ranks cost after 10,000 and after 100,000 iterations, on a local S3 server.

python -m benchmarks.scale_records
"""

import functools
import json
import os
import statistics
import tempfile
import time
import tracemalloc

import numpy as np

from benchmarks.scale_data import fresh
from packtrain import Run
from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.rank_figures import with_ranks
from packtrain.metrics.records import RankRecord, merge
from packtrain.node.host import peak_resident_memory
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.growing_file import open_growing
from packtrain.runs.records.journal import Journal
from packtrain.runs.records.writer import Writer
from packtrain.tools.report.command import report
from tests.support.made_up import record
from tests.support.object_store import CREDENTIALS, metered, object_store

LAYOUT, SIZES, ROUNDS, CHECKPOINT_EVERY = Layout(8, 4, 16), (10_000, 100_000), 7, 500


def noisy_record(seed):
    """Each rank has its own times, and each replica its own tokens, as in a real run."""
    draw, shared = np.random.default_rng(seed), {key: value for key, value in record(1).items() if key != "ranks"}
    nodes, tokens = [draw.bytes(28).hex() for _ in range(64)], draw.integers(260_000, 262_144, LAYOUT.data).tolist()
    ranks = []
    for rank in range(LAYOUT.world_size):
        phases, own = {timer: draw.normal(2000, 20) for timer in TIMERS}, tokens[rank // 32]
        memory = int(draw.integers(6e10, 7e10)) // 512 * 512
        figures = own, own, own * 10**11, sum(phases.values()), phases, draw.normal(900, 9), own * 10**9, 1e15, memory
        ranks.append(RankRecord(rank, nodes[rank // 8], LAYOUT, shared, *figures))
    return merge(ranks)


def write_history(folder, iterations, records):
    file, texts = open_growing(folder.metrics), [json.dumps(each)[len('{"iteration": 1') :] for each in records]
    for iteration in range(1, iterations + 1):
        file.append(f'{{"iteration": {iteration}{texts[iteration % len(texts)]}\n'.encode())
        if iteration % 5000 == 0:
            file.store()
    folder.write_summary({"state": "stopped", "iteration": iterations, "iterations": 10**6})


def resume(folder, last, records=()):
    """As a driver does: go back to the checkpoint, append what it trains, and store that with the next one."""
    journal = Journal(folder.metrics, writer := Writer())
    journal.cut(lambda each: each["iteration"] > last - (len(records) or 20))
    for iteration, each in enumerate(records, last - len(records) + 1):
        journal.append(each | {"iteration": iteration})
    if records:
        journal.publish(durable=True)
    assert writer.drain(60)
    writer.close()


def measure(action, meter):
    before, started = (meter.received, meter.sent), time.perf_counter()
    action()
    figures = time.perf_counter() - started, meter.received - before[0], meter.sent - before[1]
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return *figures, peak


def write_report(folder):
    with tempfile.TemporaryDirectory() as scratch:
        return os.path.getsize(report([folder], f"{scratch}/report.html")), peak_resident_memory()


def main():
    os.environ.update(CREDENTIALS)
    records = [noisy_record(seed) for seed in range(50)]
    stored, spelt_out = (sum(len(json.dumps(form(each))) for each in records) / 50 for form in (dict, with_ranks))
    print(
        f"a record takes {stored:,.0f} bytes, and {spelt_out:,.0f} with its ranks spelt out: {stored / spelt_out:.3f}x"
    )
    with object_store() as store, metered(store) as (bucket, meter):
        cases = {}
        for size in SIZES:
            write_history(RunFolder(store.bucket / str(size)), size, records)
            folder, run = RunFolder(bucket / str(size)), Run(str(bucket / str(size)))
            cases["resume", size] = functools.partial(resume, folder, size)
            cases["status", size] = run.status
            cases["follow", size] = lambda run=run, size=size: next(run.stream(size))["ranks"]
            cases["checkpoint", size] = functools.partial(resume, folder, size, records * (CHECKPOINT_EVERY // 50))
        rounds = [{case: measure(cases[case], meter) for case in sorted(cases)} for _ in range(ROUNDS)]
        print("| case | iterations | ms | bytes fetched | bytes sent | bytes of memory |")
        for case in sorted(cases):
            seconds, *sizes = map(statistics.median, zip(*(each[case] for each in rounds), strict=True))
            print(
                f"| {case[0]} | {case[1]:,} | {seconds * 1e3:.0f} | " + " | ".join(f"{each:,}" for each in sizes) + " |"
            )
        for size in SIZES:
            page, memory = fresh(write_report, str(store.bucket / str(size)))
            print(f"the report of {size:,} iterations: a page of {page / 1e6:.1f} MB, made in {memory >> 20} MiB")


if __name__ == "__main__":
    main()
