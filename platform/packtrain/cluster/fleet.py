"""The driver's view of the nodes: which have room, and a keeper on each that the run may use."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from packtrain.cluster import ray_internals
from packtrain.cluster.keeper import Bundle, Keeper
from packtrain.cluster.placement import choose_nodes, room
from packtrain.errors import InputError, RunError
from packtrain.storage import Place

_REFRESH_SECONDS = 0.5
_SILENCE_SECONDS = 10.0
_SEEING_SECONDS = 5.0  # a network file system may be slow to show a new file
_WARM_ATTEMPTS = 3


@dataclass(frozen=True)
class Needs:
    """What the run asks of every node."""

    run: str
    folder: Place
    token: str  # in the folder's driver.json
    device: str
    resources: dict[str, int]  # of one rank group
    tokens: Bundle
    weights: Bundle | None


@dataclass(frozen=True)
class Warm:
    server: str
    facts: dict[str, Any]
    tokens_root: Path
    weights_folder: Path | None


class _Gone(Exception):
    pass


class Member:
    """A node's keeper, and a thread that makes the node ready and then keeps in touch."""

    def __init__(self, node: str, name: str, needs: Needs, hosts_ranks: bool, uploading: threading.Lock) -> None:
        self.name, self._needs, self._uploading, self.hosts_ranks = name, needs, uploading, hosts_ranks
        actor = ray.remote(num_cpus=0, max_concurrency=64, label_selector={"ray.io/node-id": node})(Keeper)
        self.keeper = actor.remote(needs.run, needs.device, hosts_ranks)
        self.heard: float | None = None
        self.free_memory = 0
        self.warm: Warm | None = None
        self.error: Exception | None = None
        self.gone = threading.Event()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    @property
    def answers(self) -> bool:
        return not self.gone.is_set() and self.heard is not None and time.monotonic() - self.heard < _SILENCE_SECONDS

    def _get(self, call: Any) -> Any:
        while not ray.wait([call], timeout=0.5)[0]:
            if self.gone.is_set():
                raise _Gone
            if self.heard and time.monotonic() - self.heard > 2 and ray.wait([self.keeper.ping.remote()], timeout=2)[0]:
                self.heard = time.monotonic()
        result, self.heard = ray.get(call), time.monotonic()
        return result

    def _attend(self) -> None:
        attempts = 0
        try:
            self._check_folder()
            while not self.gone.is_set():
                self.free_memory, forking = self._get(self.keeper.ping.remote())
                if self.warm and not forking:
                    self.warm = None
                if self.warm or not self.hosts_ranks:
                    self.gone.wait(1)
                    continue
                try:
                    self.warm, attempts = self._warm_up(), 0
                except (RayTaskError, OSError) as error:
                    if (attempts := attempts + 1) == _WARM_ATTEMPTS:
                        cause = getattr(error, "cause", error)
                        raise RunError(f"node {self.name} cannot start ranks: {cause}") from None
        except (InputError, RunError) as error:
            self.error = error
        except (RayError, _Gone):
            pass
        self.gone.set()

    def _check_folder(self) -> None:
        needs, deadline = self._needs, None
        while not self._get(self.keeper.sees.remote(needs.folder / "driver.json", needs.token)):
            deadline = deadline or time.monotonic() + _SEEING_SECONDS
            if time.monotonic() > deadline or self.gone.wait(0.5):
                raise InputError(
                    f"node {self.name} cannot see run.dir {needs.folder}; "
                    "use a folder that every node mounts, or an s3:// URI that every node has credentials for"
                )

    def _warm_up(self) -> Warm:
        tokens, weights = self._stage(self._needs.tokens), self._needs.weights and self._stage(self._needs.weights)
        return Warm(*self._get(self.keeper.warm.remote()), tokens, weights)  # type: ignore[call-arg]

    def _stage(self, bundle: Bundle) -> Path:
        """Where the node has these files, after fetching them by way of the run's folder if it must."""
        if (root := self._get(self.keeper.find.remote(bundle))) is not None:
            return root
        with self._uploading:
            for name, size in bundle.sizes.items():
                if (target := self._needs.folder / bundle.name / name).size() != size:
                    Place.of(bundle.root / name).copy_to(target)
        return self._get(self.keeper.fetch.remote(bundle, self._needs.folder))

    def close(self) -> None:
        self.gone.set()
        ray.kill(self.keeper)

    def join(self) -> None:
        self._thread.join(5)


class Fleet:
    def __init__(self, needs: Needs, stages: int) -> None:
        self.needs, self._stages = needs, stages
        self.members: dict[str, Member] = {}
        self.nodes: dict[str, dict[str, Any]] = {}  # the living
        self.draining: set[str] = set()
        self.held: Counter[str] = Counter()  # groups whose resources this run's workers have
        self.refused: dict[str, Exception] = {}
        self._capacity: dict[str, int] = {}
        self._suspects: set[str] = set()  # lost a keeper: Ray takes a while to call such a node dead
        self._home, self._uploading = ray.get_runtime_context().get_node_id(), threading.Lock()
        self._refreshed = 0.0

    def name(self, node: str) -> str:
        host = self.nodes[node]["NodeManagerHostname"] if node in self.nodes else "gone"
        return self.members[node].name if node in self.members else f"{node[:8]} ({host})"

    def refresh(self, replicas: int, now: bool = False) -> None:
        """Look at the cluster, and start a keeper wherever `replicas` replicas could go."""
        if not now and time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        self._refreshed, need = time.monotonic(), self.needs.resources
        self.nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self.draining, free = ray_internals.draining_nodes(), ray_internals.available_resources()
        for node, member in list(self.members.items()):
            if member.gone.is_set() or node not in self.nodes:
                self._suspects.add(node)
                self.members.pop(node).close()
                if member.error:
                    self.refused[node] = member.error
        self._capacity = {
            node: min(room(facts["Resources"], need), self.held[node] + room(free.get(node, {}), need))
            for node, facts in self.nodes.items()
            if node not in self.draining and node not in self.refused
        }
        trusted = {node: groups for node, groups in self._capacity.items() if self._usable(node, warm=False)}
        # Single groups, so that a replica's nodes get ready one by one; and suspects, to learn whether they live.
        wanted = {node for each in (trusted, self._capacity) for node in self._spread(each, replicas)}
        for node in (wanted | {self._home}) - self.refused.keys():
            if node not in self.members:
                self.members[node] = Member(node, self.name(node), self.needs, node in wanted, self._uploading)
            self.members[node].hosts_ranks |= node in wanted

    def _spread(self, capacity: dict[str, int], replicas: int) -> tuple[str, ...]:
        return choose_nodes(capacity, self.held, replicas * self._stages, 1)

    def _usable(self, node: str, warm: bool) -> bool:
        member = self.members.get(node)
        if member is None or (member.heard is None and not member.gone.is_set()):
            return not warm and node not in self._suspects
        return member.answers and (member.warm is not None or not warm)

    def choose(self, replicas: int, warm: bool) -> tuple[str, ...]:
        """A node for each rank group. `warm`: only nodes that can fork ranks right now."""
        capacity = {node: groups for node, groups in self._capacity.items() if self._usable(node, warm)}
        return choose_nodes(capacity, self.held, replicas, self._stages)

    def release(self, keep: set[str]) -> None:
        """End the keepers of other nodes, so that those can drain or be scaled down."""
        for node in self.members.keys() - keep - {self._home}:
            if self.members[node].warm or node in self.draining:
                self.members.pop(node).close()

    def close(self) -> None:
        for member in self.members.values():
            member.close()
        for member in self.members.values():
            member.join()
