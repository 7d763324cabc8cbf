"""What passes between the driver and the rank groups.

Each message carries the full state, not a change, so either side can send it again after the aggregator has died.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packtrain.elastic.groups import GroupStatus, WorkerSet
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.link import HEARTBEAT_SECONDS
from packtrain.node.messages import Failure, Finish

PLACEMENT_VARIABLE = "PACKTRAIN_PLACEMENT"  # tells a rank group its placement's epoch and its own index
_MANY_GROUPS = 32


@dataclass(frozen=True)
class Start:
    launch: Launch
    specs: tuple[RankSpec, ...]
    servers: dict[str, str]  # each node's fork server
    holders: dict[str, str]  # by key, a node that holds each snapshot to restore


class CallOrder(NamedTuple):
    number: int
    tasks: tuple[Any, ...]  # references into Ray's object store: one for each replica, or one for all


class Answered(NamedTuple):
    number: int  # the call's
    group: int
    answers: Any  # a reference to those of the group's ranks


@dataclass(frozen=True)
class Orders:
    version: int = 0
    placement: WorkerSet | None = None
    most_groups: int = 0  # what the autoscaler is asked for
    generation: int = 0
    start: Any = None  # a reference to the generation's Start; None: no rank is to run
    calls: tuple[CallOrder, ...] = ()  # those that the ranks have not finished; none is added after `finish`
    finish: Finish | None = None
    agents: dict[str, Any] = field(default_factory=dict)
    partners: Mapping[str, str] = field(default_factory=dict)  # where each node's snapshots get their second copy
    replay: str = ""  # when this changes, groups send their recent messages again
    closing: bool = False


def report_seconds(orders: Orders) -> float:
    """Return how often a group reports when it has nothing to say. Each report costs the aggregator a call of Ray's."""
    return HEARTBEAT_SECONDS * (2 if orders.placement and len(orders.placement.nodes) > _MANY_GROUPS else 1)


def pack_report(status: GroupStatus, messages: list[tuple[int, Any]]) -> bytes:
    """Pickle a group's report. The status is pickled apart, since the aggregator only hands it on."""
    key = (status.epoch, status.index)
    condition = (status.generation, status.state)
    return pickle.dumps((key, condition, pickle.dumps(status), messages))


@dataclass(frozen=True)
class News:
    incarnation: str
    groups: list[tuple[bytes, float]]  # each one's pickled GroupStatus, and the seconds since it came
    messages: list[tuple[int, Any]]  # each with its generation: a merged record, a Saved, a Failure and so on
    lost: dict[int, Failure]  # placements whose workers Ray Train gave up, and why
