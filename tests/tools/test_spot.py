"""The watcher of spot notices, against a mock of EC2's metadata service on the loopback address."""

import json
import os
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from packtrain.tools.spot import read_notice
from tests.support.cluster import eventually


class Metadata(BaseHTTPRequestHandler):
    def answer(self, status, text=""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_PUT(self):
        valid = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(200, "secret") if valid else self.answer(400)

    def do_GET(self):
        self.server.looks += 1
        if self.headers["X-aws-ec2-metadata-token"] != "secret":
            return self.answer(401)
        has_notice = self.path == "/latest/meta-data/spot/instance-action" and self.server.notice
        self.answer(200, self.server.notice) if has_notice else self.answer(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata():
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.notice, server.looks, server.url = None, 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def notice(moment):
    return json.dumps(
        {"action": "terminate", "time": datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")}
    )


def test_a_notice_gives_its_deadline_and_a_garbled_one_still_counts(metadata):
    assert read_notice(metadata.url) is None
    metadata.notice = notice(2_000_000_000)
    assert read_notice(metadata.url) == 2_000_000_000
    metadata.notice = "<html>"
    assert read_notice(metadata.url) > time.time() + 60


@pytest.mark.slow
@pytest.mark.cluster
def test_a_notice_drains_the_node_and_the_run_leaves_it_without_a_fault(cluster, start, endless, metadata):
    driver = start(endless(parallel__data=[1, 2]), cluster)
    node = driver.event("layout")["ranks"][0]["node"]
    command = [sys.executable, "-m", "packtrain", "watch-spot", "--metadata-address", metadata.url]
    command += ["--node-id", node, "--interval", "0.1"]
    with subprocess.Popen(command, env=os.environ | cluster.environment) as watcher:
        try:
            driver.advance(1, dp=2)
            eventually(lambda: metadata.looks > 2, "looks at the metadata")
            assert not driver.events("planned_change")
            metadata.notice = notice(time.time() + 120)
            assert watcher.wait(60) == 0
        finally:
            watcher.kill()
    resumed = driver.event("resumed")
    assert (node[:8] in resumed["cause"], resumed["repeated_iterations"], driver.events("fault")) == (True, 0, [])
    cluster.kill(node)
