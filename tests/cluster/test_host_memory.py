"""Ray's real memory monitor, and a neighbouring process that crosses its threshold."""

import subprocess
import sys

import psutil
import pytest

from packtrain import Run
from tests.support.cluster import Cluster

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

ROOM = 3 << 30  # for the cluster and the run
NEIGHBOUR = """
import psutil, sys, time
held = []
while len(held) < 40:
    if psutil.virtual_memory().available > int(sys.argv[1]):
        held.append(b"x" * (1 << 27))
    time.sleep(0.02)
"""


@pytest.mark.soak
@pytest.mark.skipif(psutil.virtual_memory().available < 2 * ROOM, reason="the neighbour would fill this machine")
def test_a_run_outlasts_a_neighbour_that_fills_the_host_for_a_while(start, endless, assert_undisturbed):
    memory, recipe = psutil.virtual_memory(), endless(parallel__data=2, checkpoint__every=5)
    least = memory.available - ROOM
    monitor = {"RAY_memory_monitor_refresh_ms": "250", "RAY_memory_usage_threshold": str(1 - least / memory.total)}
    with Cluster(environment=monitor) as cluster:
        cluster.add(2, environment=monitor)
        driver = start(recipe, cluster)
        driver.event("checkpoint")
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(least - (1 << 29))]) as neighbour:
            try:
                driver.event("fault", kind="host memory")
            finally:
                neighbour.kill()
        driver.event("resumed")
        driver.advance(3)
        records = driver.stop()
    log = driver.log.read_text()
    assert ("short of memory" in log, "Traceback" in log, "Top 10 memory users" in log) == (True, False, False)
    assert Run(recipe.run.dir).checkpoints()[-1] == len(records)
    assert_undisturbed(recipe, records)
