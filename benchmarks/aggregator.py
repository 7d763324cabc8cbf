"""Whether the aggregator keeps up with 1,024 simulated ranks, in 128 groups, at one iteration a second.

python -m benchmarks.aggregator
"""

import statistics
import threading
import time

import psutil

from packtrain.cluster.connection import Connection
from packtrain.cluster.orders import pack_report
from packtrain.elastic.groups import GroupStatus, RankStatus
from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.records import GroupRecords, RankRecord
from packtrain.node.messages import Heartbeat
from tests.support.cluster import descendants, title

LAYOUT, SECONDS = Layout(8, 4, 32), 20


def report(aggregator, iteration):
    """What the groups send in one second: each its ranks' records, and with them their heartbeats."""
    shared = {"iteration": iteration, "grad_norm": 1.0, "time": time.time()}
    for group in range(LAYOUT.groups):
        ranks = range(group * LAYOUT.tensor, (group + 1) * LAYOUT.tensor)
        beats = {
            rank: RankStatus(rank, Heartbeat("training", iteration, False, "forward (llama.py:1)")) for rank in ranks
        }
        status = GroupStatus(group, f"{group:056x}", 1, ("127.0.0.1", 1), "lo", (), True, 1, "running", beats)
        phases = dict.fromkeys(TIMERS, 1.0)
        records = [RankRecord(n, status.node, LAYOUT, shared, 9, 9, 9, 1e3, phases, 1.0, 9, 1e15, 9) for n in ranks]
        aggregator.report.remote(pack_report(status, [(1, GroupRecords.of(records))]))


def main():
    with Connection() as connection:
        connection.open(device="cpu")
        from packtrain.cluster.channel import Channel

        channel, delays = Channel("simulated"), []
        channel.order(groups=frozenset(range(LAYOUT.groups)))
        while not channel.orders.replay:
            channel.receive()
        (actor,) = (process for process in descendants(psutil.Process().pid) if "ray::Aggregator" in title(process))
        for _ in range(LAYOUT.groups):  # each group keeps one call waiting for orders
            channel.aggregator.orders_after.remote(1 << 30, 10 * SECONDS)
        started, cpu = time.time(), sum(actor.cpu_times()[:2])
        for iteration in range(1, SECONDS + 1):
            threading.Timer(iteration - 1, report, (channel.aggregator, iteration)).start()
        while len(delays) < SECONDS:
            delays += [time.time() - record["time"] for _, record in channel.receive()]
        load = (sum(actor.cpu_times()[:2]) - cpu) / (time.time() - started)
    print(
        f"{LAYOUT.world_size} ranks: an iteration's record takes {statistics.median(delays):.2f} s to the driver "
        f"(worst {max(delays):.2f} s, last {delays[-1]:.2f} s); the aggregator uses {load:.1%} of a core"
    )


if __name__ == "__main__":
    main()
