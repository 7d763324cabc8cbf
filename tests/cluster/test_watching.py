"""What an operator sees of a run that waits, loses its driver and finishes."""

import time

import pytest
import requests

from packtrain import Run
from packtrain.tools.listing import list_runs
from tests.support.cluster import kill
from tests.support.webhook import SECRET_PATH, endpoint

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.soak
def test_a_run_waits_restarts_its_killed_driver_and_reports_only_its_end(cluster, start, endless, assert_undisturbed):
    recipe = endless(parallel__data=5, train__iterations=60, checkpoint__every=5)  # the cluster has room for 4
    with endpoint() as server:
        environment = {"PACKTRAIN_WEBHOOK": server.url}
        driver = start(recipe, cluster, environment=environment, arguments=["--restarts", "1"])
        driver.event("waiting")
        run = Run(recipe.run.dir)
        driver.until(lambda: run.status()["state"] == "waiting", "state of waiting")
        (listed,) = list_runs(run.dir)
        assert (listed["state"], listed["device_hours"], listed["seconds_left"]) == ("waiting", 0, None)
        assert requests.get(driver.event("report")["url"]).status_code == 401
        cluster.add(2)
        driver.advance(7)
        assert run.status()["state"] == "running"
        since = time.time()
        kill(driver.event("start")["driver_pid"])
        assert driver.event("fault", since)["kind"] == "driver"
        status = run.wait(300)
        assert (driver.wait(), status["state"]) == (0, "finished")
    records, restarted = run.metrics(), driver.event("start", since)["time"]
    assert_undisturbed(recipe, records)
    by_driver = [[each["time"] for each in records if (each["time"] > restarted) == later] for later in (False, True)]
    trained = 5 * sum(times[-1] - times[0] for times in by_driver) / 3600
    held = 5 * (time.time() - driver.event("waiting")["time"]) / 3600
    assert status["lost_device_hours"] > 0 and trained + status["lost_device_hours"] <= status["device_hours"] < held
    assert [message["text"].partition(":")[0] for message in server.messages] == [
        f"Packtrain run {run.dir} finished at iteration 60"
    ]
    log = driver.log.read_text()
    assert "restart 1 of 1" in log and "progress: 60 of 60, 0:00:00 left, loss " in log
    files = b"".join(path.read_bytes() for path in driver.log.parent.glob("*.log")) + str(run.events()).encode()
    assert SECRET_PATH.encode() not in files
