"""Looking at every node of the cluster, or at this machine where there is none, for `doctor` and `plan`."""

from __future__ import annotations

import contextlib
import socket
import uuid
from collections.abc import Iterator
from typing import Any

from packtrain.cluster.connection import Connection
from packtrain.errors import InputError
from packtrain.node.host import stated_threads
from packtrain.storage.location import Location
from packtrain.tools.doctor.examiner import NodeExaminer

_PATIENCE_SECONDS = 300


def examine(device: str = "auto", deep: bool = False, shared: Location | None = None) -> dict[str, dict[str, Any]]:
    """Return each node's facts, or its `error`, by its name. `deep` adds the measurements that take seconds."""
    with Connection() as connection, _proof(shared) as proof:
        if connection.embedded:
            with contextlib.closing(NodeExaminer("127.0.0.1", device)) as examiner:
                facts = examiner.describe()
                nodes = {
                    socket.gethostname(): facts | (examiner.measure(len(facts["gpus"]), shared, proof) if deep else {})
                }
        else:
            connection.open()
            nodes = _on_cluster(device, deep, shared, proof)
    # The ranks take their thread count from the driver's environment.
    return {name: facts | {"stated_threads": stated_threads()} for name, facts in nodes.items()}


@contextlib.contextmanager
def _proof(shared: Location | None) -> Iterator[str]:
    name = f".doctor-{uuid.uuid4().hex}"
    try:
        if shared:
            (shared / name).write(b"")
    except OSError as error:
        raise InputError(f"--storage {shared} cannot be written ({error.strerror or error}); check it") from None
    try:
        yield name
    finally:
        if shared:
            (shared / name).remove()


def _on_cluster(device: str, deep: bool, shared: Location | None, proof: str) -> dict[str, dict[str, Any]]:
    import ray

    actors = {}
    nodes = dict[str, dict[str, Any]]()
    machines = dict[str, list[str]]()
    for node in sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"]):
        name = f"{node['NodeID'][:8]} ({node['NodeManagerHostname']})"
        resources = node["Resources"]
        actor = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node["NodeID"]})(NodeExaminer)
        actors[name] = actor.remote(node["NodeManagerAddress"], device)
        nodes[name] = {"ray_cpus": resources.get("CPU", 0), "ray_gpus": resources.get("GPU", 0)}
        machines.setdefault(node["NodeManagerAddress"], []).append(name)

    def collect(calls: dict[str, Any]) -> dict[str, Any]:
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=_PATIENCE_SECONDS)
        results = {}
        for name, call in calls.items():
            try:
                results[name] = ray.get(call, timeout=0)
            except ray.exceptions.RayError as error:
                nodes[name]["error"] = (str(getattr(error, "cause", error)).strip() or "no answer").splitlines()[-1]
        return results

    try:
        for name, facts in collect({name: actor.describe.remote() for name, actor in actors.items()}).items():
            nodes[name] |= facts
        # Nodes that share a machine take turns, or they would slow each other.
        for turn in range(max(map(len, machines.values())) if deep else 0):
            due = [names[turn] for names in machines.values() if names[turn:] and "error" not in nodes[names[turn]]]
            calls = {name: actors[name].measure.remote(len(nodes[name]["gpus"]), shared, proof) for name in due}
            for name, facts in collect(calls).items():
                nodes[name] |= facts
        ring = [name for name, node in nodes.items() if "error" not in node and (node["ray_cpus"] or node["ray_gpus"])]
        for pairs in neighbours(ring) if deep else ():
            stores = collect({first: actors[first].store_address.remote() for first, _ in pairs})
            calls = {}
            for pair in (pair for pair in pairs if pair[0] in stores):
                kind = "cuda" if all(nodes[name]["device"] == "cuda" for name in pair) else "cpu"
                calls |= {name: actors[name].pair_up.remote(kind, stores[pair[0]], n) for n, name in enumerate(pair)}
            for name, answer in collect(calls).items():
                if isinstance(answer, str):
                    nodes[name]["failures"]["all-reduce with a neighbour"] = answer
                else:  # its better link: a slow node drags down one link of each neighbour, but both of its own
                    nodes[name]["all_reduce_across"] = max(answer[0], nodes[name].get("all_reduce_across", 0))
                    nodes[name]["transport_across"] = answer[1]
    finally:
        for actor in actors.values():
            ray.kill(actor)
    return nodes


def neighbours(ring: list[str]) -> list[list[tuple[str, str]]]:
    """Pair each node with the next in the ring, in at most three rounds in which no node comes twice."""
    links = [(name, ring[(n + 1) % len(ring)]) for n, name in enumerate(ring)][: len(ring) - (len(ring) < 3)]
    even = len(ring) // 2 * 2
    return [pairs for pairs in (links[0:even:2], links[1:even:2], links[even:]) if pairs]
