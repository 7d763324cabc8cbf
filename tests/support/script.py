"""A way to tell the controller of events in a chosen order. No process runs, and no real time passes."""

import copy
from dataclasses import replace

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic import events
from packtrain.elastic.controller import step
from packtrain.elastic.groups import GroupStatus
from packtrain.elastic.placement import Agent, Node
from packtrain.elastic.state import ControllerSettings, ControllerState, Lifecycle
from packtrain.node.messages import Failure, FailureKind


def ready(name, room=1):
    return Node(name, room, room, agent=Agent.READY, preparing=True, free_memory=1 << 30)


class Script:
    """Tells the controller of a head and of nodes that each hold one rank group of one rank."""

    def __init__(self, nodes="ab", replicas=(1, 3), stages=1, state_bytes=1000, **settings):
        settings = ControllerSettings(1, stages, replicas[0], 1000, state_bytes, "head", 12, **settings)
        self.state, self.done = ControllerState(settings, replicas), []
        self.nodes = {name: ready(name) for name in nodes} | {"head": replace(ready("head", 0), agent=Agent.ANSWERING)}
        self.tell(events.NodesSeen(dict(self.nodes)))
        self.wait(0)

    def tell(self, *observed):
        for event in observed:
            before = copy.deepcopy(self.state) if self.state.error is None else None
            state, to_do = step(self.state, event)
            assert before is None or repr(before) == repr(self.state), "the controller changed its argument"
            self.state, self.done = state, self.done + to_do
        return self

    def wait(self, seconds):
        return self.tell(events.TimePassed(self.state.now + seconds))

    def change(self, name, **facts):
        self.nodes[name] = replace(self.nodes.get(name, ready(name)), **facts)
        return self.tell(events.NodesSeen(dict(self.nodes))).wait(0.1)

    def report(self, state, without="", lost=None, **more):
        placement, generation = self.state.placement, self.state.generation
        groups = [
            GroupStatus(placement.epoch, index, node, generation=generation, state=state, **more)
            for index, node in enumerate(placement.nodes)
            if node not in without
        ]
        return self.tell(events.GroupsSeen(groups, lost or {})).wait(0.1)

    def list(self, iteration=0, without=""):
        """Every node that answers holds every rank's snapshot of this iteration."""
        parts = [
            Snapshot(1, rank, 2, 0, Progress(iteration), Shard("", 0, ())) for rank in range(2 if iteration else 0)
        ]
        return self.tell(events.SnapshotsListed({name: parts for name in self.nodes if name not in without}))

    def train(self, iteration=7, checkpoint=5):
        self.report("idle").list().tell(events.ProgressSeen(iteration, iteration, checkpoint))
        self.report("running", replicated=iteration)
        assert self.state.lifecycle == Lifecycle.TRAINING
        self.done = []
        return self.tell(events.IterationTimed(1))

    def crash(self, kind=FailureKind.CRASH, node="b"):
        """A rank on that node fails, and the controller gets as far as it will towards new ranks."""
        self.fail(kind, self.state.placed_nodes.index(node)).report("idle").list(7)
        return self.report("idle").list(7)

    def fail(self, kind, rank=1):
        return self.tell(events.RankFailed(self.state.generation, Failure(kind, rank, "it broke"))).wait(0.1)

    def did(self, kind):
        return [action for action in self.done if isinstance(action, kind)]
