"""Real Ray nodes and real drivers on this machine, for the tests and the benchmarks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

from packtrain.cluster.local_node import PRIVATE, LocalNode
from packtrain.recipe import yaml_file
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.journal import read_lines
from packtrain.storage.location import Location
from tests.support import warm

RESCUER = "packtrain/node/rescuer.py"  # in its command line


def eventually(condition, what, seconds=150):
    deadline = time.monotonic() + seconds
    while True:
        used = time.thread_time()
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"no {what} after {seconds} s")
        time.sleep(0.02 + min(0.5, 20 * (time.thread_time() - used)))  # the cores are needed for what is awaited


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def descendants(pid):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def kill(pid, number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _warm(options):
    environment = {**options.get("environment", {}), warm.NODE_VARIABLE: uuid.uuid4().hex}
    return options | {"setup_worker_path": warm.__file__, "environment": environment}


class Cluster:
    """A head without CPUs, and the nodes that are added to it."""

    def __init__(self, is_warm=False, **options):
        """`is_warm`: as `warm.py` describes, for the head and for the nodes that need no settings of their own."""
        self.is_warm = is_warm
        self.head, self.nodes = LocalNode(0, num_gpus=0, **(_warm(options) if is_warm else options)), {}
        self.address = self.head.wait()["address"]
        self.environment = {**PRIVATE, "RAY_ADDRESS": self.address}
        self.made_with = {}  # by node, the arguments of `add`

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end_rescuers()
        for node in (*self.nodes.values(), self.head):
            node.close()

    def dashboard(self):
        from ray._raylet import GcsClient

        client = GcsClient(address=self.address)
        return "http://" + eventually(lambda: client.internal_kv_get(b"webui:url", b"dashboard"), "dashboard").decode()

    def add(self, cpus, count=1, **options):
        is_warm = self.is_warm and options.keys() <= {"labels", "memory"}
        nodes = [
            LocalNode(cpus, self.address, num_gpus=0, **(_warm(options) if is_warm else options)) for _ in range(count)
        ]
        self.nodes |= {node.wait()["node_id"]: node for node in nodes}
        self.made_with |= {node.wait()["node_id"]: (cpus, options) for node in nodes}
        return [node.wait()["node_id"] for node in nodes]

    def kill(self, *node_ids):
        """As a preemption does: every process at once, and no goodbye."""
        nodes = [self.nodes.pop(node_id) for node_id in node_ids]
        for process in [process for node in nodes for process in descendants(node.pid)]:
            kill(process.pid)
        for node in nodes:
            node.close()

    def drain(self, node_id, seconds):
        command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", "--address", self.address]
        command += ["--node-id", node_id, "--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test"]
        command += ["--deadline-remaining-seconds", str(seconds)]
        subprocess.run(command, env=os.environ | self.environment, check=True, capture_output=True)

    def processes(self, *words):
        everything = [process for node in (self.head, *self.nodes.values()) for process in descendants(node.pid)]
        return [process for process in living(everything) if any(word in title(process) for word in words)]

    def end_rescuers(self):
        """End the rescues of drivers that a test has left running, since their storage may be gone."""
        for process in self.processes(RESCUER):
            kill(process.pid)

    def leftovers(self):
        """Processes of runs, which hold all the memory that runs share."""
        return self.processes("packtrain.node", "ray::NodeAgent", "ray::Aggregator", "ray::RankGroup", RESCUER)


def _heed_signals():
    """Under nohup or in the background, a child would inherit that these are ignored."""
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


class Driver:
    """`packtrain train` as a process of its own."""

    def __init__(
        self,
        recipe,
        scratch,
        environment=(),
        prefix=(),
        arguments=(),
        command=("-m", "packtrain", "train"),
        left_out=None,
        **options,
    ):
        """`left_out` names keys that the recipe's file is not to have. `options` are Popen's."""
        self.folder = RunFolder(Location.of(recipe.run.dir))
        self.log, path = Path(scratch) / f"driver-{time.time_ns()}.log", Path(scratch) / "recipe.yaml"
        path.write_text(yaml_file.dump(recipe.model_dump(mode="json", exclude_none=True, exclude=left_out)))
        self.started = time.time()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *command, path, *arguments],
                env={
                    name: value
                    for name, value in (os.environ | dict(environment)).items()
                    if name != "PYTHONUNBUFFERED"
                },
                **{"stdout": log, "stderr": log, "start_new_session": True, "preexec_fn": _heed_signals} | options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in descendants(self.process.pid):  # an embedded cluster would wait for its rescue
            if RESCUER in title(process):
                kill(process.pid)
        self.process.kill()
        self.process.wait()

    def metrics(self):
        return [record for _, record in read_lines(self.folder.metrics)]

    def events(self, kind=None, since=0.0):
        events = (event for _, event in read_lines(self.folder.events))
        return [event for event in events if kind in (None, event["event"]) and event["time"] >= since]

    def until(self, condition, what, seconds=150):
        def check():
            ended = self.process.poll() is not None
            if not (result := condition()) and ended:
                raise RuntimeError(f"the driver ended with status {self.process.returncode} before {what}")
            return result

        try:
            return eventually(check, what, seconds)
        except (TimeoutError, RuntimeError) as error:
            lines = [line[:200] for line in self.log.read_text().splitlines()]
            raise AssertionError("\n".join([str(error), *lines[-30:]])) from None

    def event(self, kind, /, since=0.0, **fields):
        def find():
            return next((e for e in self.events(kind, since) if fields.items() <= e.items()), None)

        return self.until(find, f"{kind} event {fields}")

    def printed(self, text):
        """Wait for this text in the log. A thread of its own prints it, so it may come after its event."""
        self.until(lambda: text in self.log.read_text(), f"the line {text!r}")

    def advance(self, count=2, dp=None):
        """Wait for this many iterations to finish from now on, on `dp` replicas if that is given."""
        now = time.time()

        def enough():
            recent = [record for record in self.metrics()[-50:] if record["time"] > now and dp in (None, record["dp"])]
            return len(recent) >= count and recent[-1]

        return self.until(enough, f"{count} iterations on {dp} replicas")

    def ranks(self):
        return self.events("layout")[-1]["ranks"]

    def wait(self, seconds=200):
        self.until(lambda: self.process.poll() is not None, "the end", seconds)
        return self.process.returncode

    def stop(self):
        self.process.terminate()
        assert self.wait() == 0, self.log.read_text()[-3000:]
        return self.metrics()


@contextlib.contextmanager
def namespace(*flags, setup="true"):
    """A process that holds new namespaces open. Gives its id and the prefix that runs a command in them."""
    command = ["unshare", *flags, "sh", "-c", f"{setup} && echo up && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield holder.pid, ["nsenter", f"--target={holder.pid}", *flags, f"--wd={os.getcwd()}"]


class Side(NamedTuple):
    """One end of a link."""

    prefix: list[str]
    interface: str
    address: str

    @property
    def node_options(self):
        return {"prefix": self.prefix, "environment": ROUTED, "node_ip_address": self.address}


LOOPBACK = Side([], "lo", "127.0.0.1")
ROUTED = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": ""}  # each rank finds its interface itself


@contextlib.contextmanager
def linked_namespaces():
    """Two new networks, with nothing but a link between them."""
    with namespace("--net") as (_, near), namespace("--net") as (far_pid, far):
        subprocess.run([*near, *f"ip link add near type veth peer name far netns {far_pid}".split()], check=True)
        sides = Side(near, "near", "10.77.0.1"), Side(far, "far", "10.77.0.2")
        for prefix, device, address in sides:
            setup = f"ip link set lo up && ip address add {address}/24 dev {device} && ip link set {device} up"
            subprocess.run([*prefix, "sh", "-c", setup], check=True)
        yield sides


def has_namespaces():
    with contextlib.suppress(OSError):
        return subprocess.run(["unshare", "--net", "--mount", "ip", "link"], capture_output=True).returncode == 0
    return False
