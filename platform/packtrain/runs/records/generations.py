"""The events in the life of a generation of ranks, in the words of the run's log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packtrain.elastic.groups import GroupStatus
from packtrain.layout.choice import LayoutChoice
from packtrain.metrics.records import Record
from packtrain.metrics.stragglers import StragglerWatch
from packtrain.node.launch import Launch
from packtrain.node.messages import Failure, Scored
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.iterations import IterationLog
from packtrain.runs.records.tally import Tally


class GenerationLog:
    launch: Launch  # the latest, once there is one

    def __init__(self, events: EventLog, iterations: IterationLog, tally: Tally) -> None:
        self._events = events
        self._iterations = iterations
        self._tally = tally
        self.nodes: dict[str, Any] = {}  # the facts of each that has held ranks
        self.count = 0
        self.lacks_scores = True  # until the ranks say that every sample has its scores
        self.stragglers = StragglerWatch()

    def waiting(self, lack: str, replicas: int, fewest: int) -> None:
        self._events.add("waiting", f"waiting for nodes: {lack}", replicas=replicas, minimum=fewest)

    def begin(self, launch: Launch, nodes: dict[str, Any]) -> None:
        self.launch, self.count, self.stragglers = launch, self.count + 1, StragglerWatch()
        self.nodes |= nodes
        if not launch.generation.snapshots:
            text = "warning: host memory is too short for snapshots; recovery uses checkpoints"
            self._events.add_once("snapshots_off", text)

    @property
    def _source(self) -> str:
        if self.launch.generation.restore is None:
            return "start"
        return "checkpoint" if self.launch.generation.restore.folder else "snapshot"

    def chosen(self, choice: LayoutChoice) -> None:
        details = {"predicted_s": round(choice.seconds, 4), "needed_bytes": choice.needed_bytes}
        self._events.add("layout_chosen", f"chosen: {choice.reason}", reason=choice.reason, **details)

    def layout(self, groups: Sequence[GroupStatus]) -> None:
        plan = self.launch.plan
        run = plan.run
        iteration = self.launch.generation.first_iteration - 1
        layout = plan.layout
        recipe = run.recipe
        nodes = {group.node for group in groups}
        phase = run.data.phase(iteration + 1)
        ranks = [
            {
                "rank": rank,
                "pid": status.pid,
                "node": group.node,
                "host": self.nodes[group.node]["host"],
                "group_pid": group.pid,
            }
            for group in groups
            for rank, status in group.ranks.items()
        ]
        batch = run.source.describe_batches(phase, layout.data, plan.micro_size(iteration + 1))
        text = (
            f"layout: {layout} = {layout.world_size} ranks in {len(groups)} rank groups, "
            f"ZeRO-{recipe.parallel.zero}, {run.device}, {run.precision}, nodes: {len(nodes)}\n{batch}"
        )
        if iteration:
            text += f"\ncontinuing from the {self._source} of iteration {iteration}"
        details = layout.as_fields() | {"zero": recipe.parallel.zero, "sequence": recipe.parallel.sequence}
        details |= dict(recipe.memory)
        self._events.add("layout", text, iteration=iteration + 1, ranks=ranks, source=self._source, **details)

    def scored(self, message: Scored) -> None:
        if not message.total:  # the run has no corpus, so its steps are scored as they come
            return
        count = f"{message.done:,} of {message.total:,} samples"
        if message.by == "initial":
            self._events.add("reference", f"scoring the reference: {count}", done=message.done, total=message.total)
        else:
            self._events.add("teacher", f"scoring with the teacher: {count}", done=message.done, total=message.total)
        self.lacks_scores = message.done < message.total

    def training(self) -> None:
        if pause := self._tally.resume():
            text = "training again after {stall_s:.1f} s, repeating {repeated_iterations} iterations ({cause})"
            self._events.add("resumed", text.format(**pause), source=self._source, **pause)

    def look_for_stragglers(self, record: Record) -> None:
        for each in self.stragglers.add(record):
            where = f"node {each['node'][:8]} ({self.nodes[each['node']]['host']})"
            text = f"warning: rank {each['rank']} on {where} is a straggler, {each['slowdown']}x slower than the rest"
            self._events.add("straggler", text, **each)

    def set_aside(self, node: str, name: str, cause: str, seconds: float) -> None:
        text = f"warning: node {name} is set aside for {seconds:.0f} s, since {cause}"
        self._events.add("node_set_aside", text, node=node, cause=cause, seconds=round(seconds))

    def no_partner(self, name: str) -> None:
        text = (
            f"warning: no other node has the memory for a second copy of the snapshots of node {name}; "
            "if it is lost, recovery uses a checkpoint"
        )
        self._events.add_once("snapshots_unreplicated", text)

    def planned_change(self, reason: str) -> None:
        self._tally.interrupt(reason, fault=False)
        self._events.add("planned_change", f"{reason}: finishing the iteration in hand", cause=reason)

    def restart_for_a_phase(self, start: int) -> None:
        reason = f"the phase from iteration {start} needs new ranks"
        self._tally.interrupt(reason, fault=False)
        self._events.add("planned_change", reason, cause=reason)

    def fault(self, failure: Failure, node: str | None, fatal: bool) -> None:
        """Record a fault. A fatal one gets no line in the log, since it becomes the command's error."""
        self._tally.interrupt(str(failure))
        iteration = self._iterations.last + 1
        details = {"kind": failure.kind, "cause": str(failure), "rank": failure.rank, "node": node}
        trace = {"traceback": failure.traceback} if failure.traceback else {}
        text = None if fatal else f"fault in iteration {iteration}: {failure}"
        self._events.add("fault", text, **details, iteration=iteration, **trace)
