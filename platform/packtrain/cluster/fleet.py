"""The cluster's nodes and the run's agents on them, as the driver sees and commands them."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Shard
from packtrain.checkpoint.store import CheckpointStore
from packtrain.cluster import ray_internals
from packtrain.cluster.agent_connection import AgentConnection, Needs, ReadyNode
from packtrain.cluster.demand import ACCELERATOR_LABEL
from packtrain.cluster.orders import ForkingNode
from packtrain.elastic.placement import Agent, Node
from packtrain.elastic.snapshots import CompleteSnapshot
from packtrain.errors import InputError
from packtrain.runs.commits.exactness import cpu_name

_REFRESH_SECONDS = 0.5
_EMBEDDED_REFRESH_SECONDS = 5.0  # its one node never changes, and each look takes a core from the ranks
_LISTING_SECONDS = 5.0
# The labels that tell which nodes may fail together, such as ray.io/availability-zone and topology.kubernetes.io/rack.
_ZONE = re.compile(r"(.*[/_.-])?zone")
_RACK = re.compile(r"(.*[/_.-])?rack")


class Fleet:
    def __init__(self, needs: Needs, embedded: bool, unfit: Callable[[dict[str, Any]], str | None]) -> None:
        """Begin without any agents. `unfit` says, from a node's facts, why it cannot run the recipe."""
        self._unfit = unfit
        self._see_folder = set[str]()
        self.needs = needs
        self._refresh_seconds = _EMBEDDED_REFRESH_SECONDS if embedded else _REFRESH_SECONDS
        self.agents: dict[str, AgentConnection] = {}
        self.nodes: dict[str, dict[str, Any]] = {}  # the living, as Ray describes them
        self.snapshot_paths: dict[str, dict[str, str]] = {}  # by node and key, from the last listing
        self._refusals: dict[str, Exception] = {}
        self.attempt = needs.rescue.attempt  # in its shards' names, which no later start of the run may use again
        self._lost_an_agent: set[str] = set()
        self._uploading = threading.Lock()
        self._refresh_at = 0.0
        self._hardware: dict[str, tuple[dict[str, Any], int]] = {}  # by node, its facts and the memory for ranks
        self._taken_by_others: dict[str, int] = {}  # by node, in rank groups
        self._lost_agents: list[AgentConnection] = []  # whose rescuers may hold what the run has nowhere else
        self.wake: Callable[[], None] = lambda: None

    def observe(self, reserved: Callable[[], Mapping[str, int | None]], fresh: bool = False) -> dict[str, Node]:
        """Describe each living node, with its agent as it is now. `reserved` counts the run's own rank groups.

        What Ray says of the nodes may be a moment old, unless `fresh` is set.
        """
        if fresh or time.monotonic() >= self._refresh_at:
            self._refresh_at = time.monotonic() + self._refresh_seconds
            self.nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
            self._draining, free = ray_internals.draining_nodes(), ray_internals.available_resources()
            ours = reserved()
            for node in self.nodes:
                if (count := ours.get(node, 0)) is not None:
                    self._taken_by_others[node] = max(self._room(node) - self._groups_in(free.get(node, {})) - count, 0)
        for node, agent in list(self.agents.items()):
            if agent.sees_folder:
                self._see_folder.add(node)
            if agent.ready and (reason := self._unfit(agent.ready.facts)):
                self._refusals[node] = InputError(f"node {agent.name} cannot run the recipe: {reason}")
                agent.prepares = False
                agent.ready = None
            if agent.gone.is_set() or node not in self.nodes:
                self._lost_an_agent.add(node)
                self._lost_agents.append(agent)
                self.agents.pop(node).close()
                if agent.error:
                    self._refusals[node] = agent.error
        return {node: self._describe(node) for node in self.nodes}

    def _name(self, node: str) -> str:
        return f"{node[:8]} ({self.nodes[node]['NodeManagerHostname']})"

    def _groups_in(self, resources: Mapping[str, float]) -> int:
        return int(min((resources.get(name, 0) + 1e-6) // amount for name, amount in self.needs.resources.items()))

    def _room(self, node: str) -> int:
        is_allowed = not self.needs.accelerators or self._accelerator(node) in self.needs.accelerators
        return self._groups_in(self.nodes[node]["Resources"]) if is_allowed else 0

    def _accelerator(self, node: str) -> str | None:
        """Return Ray's type of the node's accelerators, which is a label or a resource."""
        described = self.nodes[node]
        resources = (name.partition(":") for name in described["Resources"])
        stated = next((kind for key, _, kind in resources if key == "accelerator_type"), None)
        return described["Labels"].get(ACCELERATOR_LABEL) or stated

    def accelerator_types(self) -> set[str]:
        return {kind for node in self.nodes if (kind := self._accelerator(node))}

    def _label(self, node: str, key: re.Pattern[str]) -> str | None:
        return next((value for name, value in sorted(self.nodes[node]["Labels"].items()) if key.fullmatch(name)), None)

    def _describe(self, node: str) -> Node:
        agent = self.agents.get(node)
        if agent and agent.last_ready:
            memory = min(agent.memory_at_first, int(self.nodes[node]["Resources"].get("memory", agent.memory_at_first)))
            self._hardware[node] = (
                agent.last_ready.facts,
                memory if self.needs.device == "cpu" else agent.memory_at_first,
            )
        facts, memory = self._hardware.get(node, ({}, 0))
        device = facts and (facts["gpus"][0]["name"] if facts["gpus"] else cpu_name(facts))
        return Node(
            name=self._name(node),
            room=self._room(node),
            free_room=self._room(node) - self._taken_by_others.get(node, 0),
            draining=node in self._draining,
            agent=agent.state if agent else Agent.NONE,
            preparing=bool(agent and agent.prepares),
            lost_an_agent=node in self._lost_an_agent,
            free_memory=agent.free_memory if agent else 0,
            refusal=self._refusals.get(node),
            zone=self._label(node, _ZONE),
            rack=self._label(node, _RACK),
            facts=facts,
            memory=memory,
            kind=f"{device} / {self._accelerator(node) or ''}" if device else None,
        )

    def start_agent(self, node: str, prepare: bool) -> None:
        if node not in self.agents:
            self.agents[node] = AgentConnection(
                node,
                self._name(node),
                self.needs,
                prepare,
                self._uploading,
                node in self._see_folder,
                lambda: self.wake(),
            )
        self.agents[node].prepares |= prepare

    def end_agent(self, node: str) -> None:
        agent = self.agents.pop(node)
        agent.let_the_rescuer_go(dismiss=True)
        agent.close()

    def ready_nodes(self) -> dict[str, ForkingNode]:
        return {node: self.forking_node(node, agent.ready) for node, agent in self.agents.items() if agent.ready}

    def forking_node(self, node: str, ready: ReadyNode) -> ForkingNode:
        """Return how the node's ranks are forked. Each sees all of its GPUs, or NCCL could not use their links."""
        count = int(self.nodes[node]["Resources"].get("GPU", 0)) if self.needs.device == "cuda" else 0
        stated = ready.facts.get("visible_gpus")
        return ForkingNode(ready.server, tuple(stated.split(",") if stated and count else map(str, range(count))))

    def rescuers(self) -> dict[str, dict[str, Any]]:
        """Return the process of each agent's rescuer, by the rescuer's name."""
        return {agent.rescuer_name: agent.rescuer_process for agent in self.agents.values() if agent.rescuer_process}

    def actors(self) -> dict[str, Any]:
        return {node: agent.actor for node, agent in self.agents.items()}

    def list_snapshots(self) -> dict[str, list[Snapshot]]:
        """Return the snapshots that each node holds, and give up on any agent that does not answer.

        Call it only while no rank runs.
        """
        calls = {node: agent.actor.inventory.remote() for node, agent in self.agents.items() if agent.heard is not None}
        answered = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_LISTING_SECONDS)[0] if calls else []
        held: dict[str, list[tuple[Snapshot, str]]] = {}
        for node, call in calls.items():
            with contextlib.suppress(RayError):
                if call in answered:
                    held[node] = ray.get(call)
            if node not in held:
                self.agents[node].gone.set()
        self.snapshot_paths = {node: {snapshot.key: path for snapshot, path in each} for node, each in held.items()}
        return {node: [snapshot for snapshot, _ in each] for node, each in held.items()}

    def free_snapshots(self, newest: int, spared: int | None) -> None:
        for agent in self.agents.values():
            agent.actor.free_snapshots.remote(newest, spared)
        while self._lost_agents:
            self._lost_agents.pop().let_the_rescuer_go(dismiss=True)

    def snapshot_saver(
        self, snapshot: CompleteSnapshot, holders: Mapping[str, str], store: CheckpointStore
    ) -> Callable[[], list[Shard]]:
        """Return a function, safe on any thread, that has the agents write the snapshot as a checkpoint's shards."""
        actors = self.actors()
        attempt = self.attempt

        def save() -> list[Shard]:
            try:
                return ray.get(
                    [actors[holders[part.key]].persist.remote(part, store, attempt) for part, _ in snapshot.parts]
                )
            except RayTaskError as error:
                raise error.cause from None

        return save

    def let_the_rescuers_go(self, dismiss: bool) -> None:
        """Close the lines to all rescuers. Unless they are dismissed, they save the newest snapshot."""
        self.wake = lambda: None
        for agent in (*self.agents.values(), *self._lost_agents):
            agent.let_the_rescuer_go(dismiss)

    def close(self) -> None:
        for agent in self.agents.values():
            agent.close()
        for agent in self.agents.values():
            agent.join()
