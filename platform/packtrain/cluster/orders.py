"""What passes between the driver and the rank groups.

Each message carries the full state, not a change, so either side can send it again after the aggregator has died.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packtrain.elastic.copies import Partners
from packtrain.elastic.groups import GroupStatus
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.link import HEARTBEAT_SECONDS
from packtrain.node.messages import Finish
from packtrain.node.rank_process import DeviceSeat

_MANY_GROUPS = 32


@dataclass(frozen=True)
class Start:
    launch: Launch
    specs: tuple[RankSpec, ...]
    servers: dict[str, str]  # each node's fork server
    holders: dict[str, str]  # by key, a node that holds each snapshot to restore
    keep_processes: bool


class ForkingNode(NamedTuple):
    """Tells a node's rank groups how to fork their processes."""

    server: str  # the fork server's address
    visible_gpus: tuple[str, ...]  # all of the node's, in an order that never changes; none for a run on CPUs

    def seats(self, gpus: Sequence[str], count: int) -> list[DeviceSeat]:
        """Return the device of each process of a group that holds these GPUs, or else `count` CPUs."""
        visible = ",".join(self.visible_gpus)
        return [DeviceSeat(f"cuda:{self.index_of(gpu)}", visible) for gpu in gpus] or [DeviceSeat("cpu")] * count

    def index_of(self, gpu: str) -> int:
        return self.visible_gpus.index(gpu)


class CallOrder(NamedTuple):
    number: int
    tasks: tuple[Any, ...]  # references into Ray's object store: one for each replica, or one for all


class Answered(NamedTuple):
    number: int  # the call's
    ranks: tuple[int, ...]  # the group's
    answers: Any  # a reference to those of the group's ranks


@dataclass(frozen=True)
class Orders:
    version: int = 0
    group_size: int = 1
    groups: frozenset[int] = frozenset()  # the numbers of all of the run's rank groups
    ready_nodes: Mapping[str, ForkingNode] = field(default_factory=dict)
    placement: tuple[int, ...] = ()  # the numbers of the generation's groups, in the order of the ranks
    generation: int = 0
    start: Any = None  # a reference to the generation's Start; None: no rank is to run
    calls: tuple[CallOrder, ...] = ()  # those that the ranks have not finished; none is added after `finish`
    finish: Finish | None = None
    checkpoint_after: int = 0  # unless it is 0, a checkpoint of a later iteration is wanted
    agents: dict[str, Any] = field(default_factory=dict)
    partners: Partners = field(default_factory=dict)
    replay: str = ""  # when this changes, groups send their recent messages again
    is_steady: bool = False  # the ranks are training, and nothing depends on hearing of them within a second
    closing: bool = False


def report_seconds(orders: Orders) -> float:
    """Return how often a group reports when it has nothing to say. Each report costs the aggregator a call of Ray's."""
    return HEARTBEAT_SECONDS * (2 if orders.is_steady or len(orders.groups) > _MANY_GROUPS else 1)


def pack_report(status: GroupStatus, messages: list[tuple[int, Any]]) -> bytes:
    """Pickle a group's report. The status is pickled apart, since the aggregator only hands it on."""
    return pickle.dumps((status.number, status.condition, pickle.dumps(status), messages))


@dataclass(frozen=True)
class News:
    incarnation: str
    groups: list[tuple[bytes, float]]  # each one's pickled GroupStatus, and the seconds since it came
    messages: list[tuple[int, Any]]  # each with its generation: a merged record, a Saved, a Failure and so on
