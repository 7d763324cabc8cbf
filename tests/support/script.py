"""A way to tell the controller of events in a chosen order. No process runs, and no real time passes."""

import functools
from dataclasses import replace

from packtrain import Recipe
from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic import actions, events
from packtrain.elastic.controller import step
from packtrain.elastic.groups import NO_ROOM, GroupStatus
from packtrain.elastic.placement import Agent, Node
from packtrain.elastic.state import ControllerSettings, ControllerState, Lifecycle
from packtrain.layout.choosing import LayoutChooser
from packtrain.model.trained import trained_config
from packtrain.node.messages import Failure, FailureKind
from tests.support.tiny_models import ODD_LLAMA, ODD_QWEN_MOE

FACTS = {"core_flops": 5e10, "cores": 1}
# Wide enough that each further device makes an iteration faster.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
}


def ready(name, room=1):
    hardware = {"facts": FACTS, "memory": room << 34, "kind": "CPU / "}
    return Node(name, room, room, agent=Agent.READY, preparing=True, free_memory=1 << 30, **hardware)


def no_room(nodes):
    return {name: Failure(FailureKind.GROUP, None, NO_ROOM, node=name) for name in nodes}


@functools.cache
def _chooser(with_devices, stages, expert, micro_size, replicas):
    size = {"devices": [count * stages for count in replicas]} if with_devices else {"data": list(replicas)}
    stated = {axis: count for axis, count in (("pipeline", stages), ("expert", expert)) if count > 1}
    model = ODD_QWEN_MOE | {"num_experts": 4} if expert > 1 else ODD_LLAMA
    recipe = Recipe(
        model={"config": model | _SIZES, "tokenizer": "bytes"},
        data={"sources": [{"path": "builtin:python-docs"}], "seq_len": 256},
        batch={"global_size": 12, "micro_size": micro_size},
        parallel=size | stated,
        train={"iterations": 1000},
    )
    return LayoutChooser(recipe, trained_config(recipe))


class Script:
    """Tells the controller of a head and of nodes that each hold one rank group of one rank.

    The layouts come from the real chooser. With `devices`, that range replaces `replicas`, and the layout is open.
    """

    def __init__(self, nodes="ab", replicas=(1, 3), stages=1, devices=None, micro_size=1, described=None, **settings):
        replicas = devices or replicas
        chooser_for = functools.partial(_chooser, bool(devices), stages, settings.get("step", 1), micro_size)
        settings = {"iterations": 1000, "state_bytes": 1000, "checkpoint_interval": 0} | settings
        settings = ControllerSettings(
            group_size=1,
            stages=stages,
            fewest_replicas=replicas[0],
            driver_node="head",
            global_size=12,
            chooser_for=chooser_for,
            chooses_its_layout=bool(devices),
            **settings,
        )
        self.state = ControllerState(settings, replicas)
        self.done = []
        self._node_of_group = {}
        self.nodes = {name: replace(ready(name), **(described or {}).get(name, {})) for name in nodes}
        self.nodes["head"] = replace(ready("head", 0), agent=Agent.ANSWERING)
        self.tell(events.NodesSeen(dict(self.nodes)))
        self.wait(0)

    def tell(self, *observed):
        for event in observed:
            before = repr(self.state)
            state, to_do = step(self.state, event)
            assert before == repr(self.state), "the controller changed its argument"
            self.state = state
            self.done += to_do
            self._node_of_group |= state.group_nodes
        return self

    def wait(self, seconds):
        return self.tell(events.TimePassed(self.state.now + seconds))

    def change(self, name, **facts):
        self.nodes[name] = replace(self.nodes.get(name, ready(name)), **facts)
        return self.tell(events.NodesSeen(dict(self.nodes))).wait(0.1)

    def report(self, state, without="", lost=None, cold="", **more):
        """The placed groups are in this state, and the others are idle. `without`, `lost` and `cold` name nodes."""
        placement = self.state.placement
        groups = [
            GroupStatus(number, node, is_warm=node not in cold, generation=self.state.generation)
            for number, node in self.state.group_nodes.items()
            if node not in without
        ]
        groups = [replace(each, state=state, **more) if each.number in placement else each for each in groups]
        losses = {number: lost[node] for number, node in self.state.group_nodes.items() if node in (lost or {})}
        return self.tell(events.GroupsSeen(groups, losses)).wait(0.1)

    def list(self, iteration=0, without=""):
        """Every node that answers holds every rank's snapshot of this iteration."""
        parts = [
            Snapshot(1, rank, 2, 0, Progress(iteration), Shard("", 0, ())) for rank in range(2 if iteration else 0)
        ]
        return self.tell(events.SnapshotsListed({name: parts for name in self.nodes if name not in without}))

    def train(self, iteration=7, checkpoint=5, start_seconds=0):
        self.report("idle").list().wait(start_seconds).tell(events.ProgressSeen(iteration, iteration, checkpoint))
        self.report("running", replicated=iteration)
        assert self.state.lifecycle == Lifecycle.TRAINING
        self.done = []
        return self.tell(events.IterationTimed(1))

    def iterate(self, count=1, seconds=1.0):
        """The ranks train this many iterations."""
        for _ in range(count):
            iteration = self.state.iteration + 1
            progress = events.ProgressSeen(iteration, iteration, self.state.last_checkpoint)
            self.tell(events.IterationTimed(seconds), progress).wait(seconds)
        return self

    def reform(self):
        """The ranks finish as they were asked to, and the controller gets as far as it will towards new ones."""
        assert self.state.finish
        return self.report("finished").report("idle").report("idle").list(self.state.iteration)

    def crash(self, kind=FailureKind.CRASH, node="b"):
        """A rank on that node fails, and the controller gets as far as it will towards new ranks."""
        self.fail(kind, self.state.placed_nodes.index(node)).report("idle").list(7)
        return self.report("idle").list(7)

    def fail(self, kind, rank=1, **more):
        return self.tell(events.RankFailed(self.state.generation, Failure(kind, rank, "it broke", **more))).wait(0.1)

    def did(self, kind):
        return [action for action in self.done if isinstance(action, kind)]

    def ended_on(self):
        """The nodes of the rank groups that have been ended, in that order."""
        return [self._node_of_group[action.number] for action in self.did(actions.EndGroup)]
