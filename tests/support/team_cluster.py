"""A cluster as a team runs one: `ray start` on a head and a worker, a token, and no Packtrain on the nodes."""

import contextlib
import json
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import requests
import yaml

from packtrain.cluster.local_node import PRIVATE
from tests.support.cluster import descendants, eventually, free_port, kill
from tests.support.installs import ROOT, dependencies_only

# `ray start` refuses a second node on loopback. This lifts that one check, and leaves every address as it is.
_RAY = """
import types, ray.scripts.scripts as command
command.ray_constants = types.SimpleNamespace(**vars(command.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
command.main()
"""


class TeamCluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="pt-", dir="/tmp"))  # a socket's path holds 107 bytes
        self.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.token, self.url = secrets.token_hex(16), f"http://127.0.0.1:{free_port()}"
        self.storage_key = secrets.token_hex(16)
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")  # no metadata look-up
        self.client = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token, "RAY_API_SERVER_ADDRESS": self.url}
        self.variables = dependencies_only(self.folder / "python") | PRIVATE | self.client
        self.variables |= {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder), "RAY_enable_worker_prestart": "0"}
        self.variables["AWS_SECRET_ACCESS_KEY"] = self.storage_key

    def start(self):
        port = free_port()
        often = json.dumps({"metrics_report_interval_ms": 2000})
        self._node(
            1,
            "--head",
            f"--port={port}",
            f"--dashboard-port={self.url.split(':')[-1]}",
            "--num-cpus=0",
            f"--ray-client-server-port={free_port()}",
            f"--system-config={often}",
        )
        self._node(2, f"--address=127.0.0.1:{port}", "--num-cpus=8")

    def _node(self, number, *options):
        common = "--block --node-ip-address=127.0.0.1 --num-gpus=0 --object-store-memory=200000000"
        common += f" --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port={free_port()}"
        process, log = self.spawn("python", "-c", _RAY, "start", *common.split(), *options)
        eventually(lambda: time.sleep(0.2) or process.poll() is not None or self._nodes() == number, "node", 60)
        assert process.poll() is None, Path(log.name).read_text()

    def spawn(self, *command):
        log = self.enter_context((self.folder / f"{secrets.token_hex(4)}.log").open("w"))
        process = subprocess.Popen(command, env=self.variables, cwd=self.folder, stdout=log, stderr=log)

        def end():
            family = descendants(process.pid)
            for each in (process, *family):
                kill(each.pid)
            process.wait()
            psutil.wait_procs(family, timeout=2)

        self.callback(end)
        return process, log

    def get(self, path, **query):
        answer = requests.get(self.url + path, query, headers={"Authorization": f"Bearer {self.token}"}, timeout=60)
        answer.raise_for_status()
        return answer.json()

    def _nodes(self):
        with contextlib.suppress(requests.RequestException):
            return len(self.listed("nodes"))

    def listed(self, kind):
        return self.get(f"/api/v0/{kind}", detail="true")["data"]["result"]["result"]

    def ray(self, *arguments):
        """The real command, from the root of the checkout."""
        command = ["python", "-m", "ray.scripts.scripts", *arguments]
        return subprocess.run(command, env=self.variables, cwd=ROOT, capture_output=True, text=True, timeout=120)

    def job(self, name):
        return self.get(f"/api/jobs/{name}")

    def log(self, name):
        return self.get(f"/api/jobs/{name}/logs")["logs"]

    def prometheus(self, config):
        """Starts one with this configuration, made quicker. Returns a function from a query to its series."""
        settings, address = yaml.safe_load(config.read_text()), f"127.0.0.1:{free_port()}"
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config.write_text(yaml.safe_dump(settings))
        data = self.folder / "prometheus"
        self.spawn(
            "prometheus", f"--config.file={config}", f"--web.listen-address={address}", f"--storage.tsdb.path={data}"
        )

        def query(expression):
            with contextlib.suppress(requests.ConnectionError, requests.JSONDecodeError):
                return requests.get(f"http://{address}/api/v1/query", {"query": expression}).json()["data"]["result"]
            return []

        query.address = address
        return query
