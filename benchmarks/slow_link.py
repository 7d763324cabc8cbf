"""Tokens/s on two nodes with a slow link between them, beside Transformers + DeepSpeed ZeRO-1, both in fp32.

    python -m benchmarks.slow_link [--iterations 3] [--setting 1,eager]

It needs root and iproute2. Each contender gets two network namespaces and a link of its own. The baseline first runs on
an unlimited link, and the limit is then set so that its bytes take as long as its computing.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time

import numpy as np

from benchmarks.throughput import baseline, save_batches
from benchmarks.turns import packtrain_train, race, spread
from benchmarks.workload import workload
from tests.support.cluster import ROUTED, Cluster, eventually, linked_namespaces


def limit(sides, bytes_per_s):
    for side in sides:
        rule = f"tc qdisc add dev {side.interface} root tbf rate {int(bytes_per_s)}bps burst 64kb latency 100ms"
        # With small socket buffers, next to nothing drains while a contender is stopped between its turns.
        buffers = "echo 4096 65536 262144 > /proc/sys/net/ipv4/tcp_wmem"
        subprocess.run([*side.prefix, "sh", "-c", f"{rule} && {buffers}"], check=True)


def sent_bytes(side):
    command = [*side.prefix, "ip", "-json", "-statistics", "link", "show", side.interface]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["stats64"]["tx"]["bytes"]


def calibrate(setting, recipe, batches):
    """The baseline's bytes in each direction and its seconds, for an iteration on an unlimited link."""
    with linked_namespaces() as sides, baseline("zero1", setting, recipe, batches, sides) as free:
        sent = []
        for count in (1, 2):
            eventually(lambda count=count: time.sleep(0.2) or len(free.records()) >= count, "iteration", 600)
            sent.append(sent_bytes(sides[0]))
        return sent[1] - sent[0], free.records()[1]["iteration_ms"] / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--setting", default="1,eager", help="the baseline's micro-batch size, and eager or compiled")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        batches = save_batches(recipe := workload(scratch), scratch)
        size, seconds = calibrate(options.setting, recipe, batches)
        our_sides, their_sides = (stack.enter_context(linked_namespaces()) for _ in range(2))
        for sides in (our_sides, their_sides):
            limit(sides, size / seconds)
        cluster = stack.enter_context(Cluster(**our_sides[0].node_options))
        for side in our_sides:
            cluster.add(1, **side.node_options)
        cluster.environment |= ROUTED
        ours = stack.enter_context(packtrain_train("ours", recipe, scratch, cluster, our_sides[0].prefix))
        ours.least_warm_up = 4  # by then the snapshots' budget has seen what their second copies cost on this link
        theirs = stack.enter_context(baseline("zero1", options.setting, recipe, batches, their_sides))
        rates = race([ours, theirs], 1, options.iterations)
        losses = ([record["loss"] for record in each.records()[: 1 + options.iterations]] for each in (ours, theirs))
        np.testing.assert_allclose(*losses, rtol=1e-4)
        speed, their_speed = (statistics.median(rates[each.name]) for each in (ours, theirs))
        on_link = seconds * their_speed / theirs.records()[0]["tokens"]
    print(
        f"at {size / seconds * 8 / 1e6:.0f} Mbit/s, where the baseline spends {on_link:.0%} of its time on the link: "
        f"{spread(rates['ours'])} against {spread(rates[theirs.name])} tokens/s, {speed / their_speed:.2f}x"
    )


if __name__ == "__main__":
    main()
