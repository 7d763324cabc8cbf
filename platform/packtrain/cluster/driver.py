"""The run's control loop: gather rank groups, start a generation of ranks, watch it, and go round again."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import ray
from ray.exceptions import RayError

from packtrain.checkpoint.state import SavedState
from packtrain.cluster.channel import Channel
from packtrain.cluster.demands import memory_warning, needs_of, seat_ranks, snapshots_fit
from packtrain.cluster.fleet import Fleet, Warm
from packtrain.cluster.gauges import Gauges
from packtrain.cluster.placement import choose_peers
from packtrain.cluster.protocol import Placement, Start
from packtrain.cluster.ray_internals import dashboard_address
from packtrain.cluster.snapshots import FoundSnapshot, roll_call
from packtrain.cluster.trainer import Workers
from packtrain.cluster.watchdog import Retries, Watchdog, describe, root_cause
from packtrain.engine.devices import choose_precision
from packtrain.engine.host import stated_threads
from packtrain.engine.messages import Failure, Finish, Launch, Notice, Saved
from packtrain.errors import RunError
from packtrain.recipe.layout import Layout
from packtrain.runs.controls import Controls
from packtrain.runs.job import Job
from packtrain.runs.recorder import Recorder

_WIND_DOWN_SECONDS = 5.0
_SETTLE_SECONDS = 1.0  # how long a larger layout must stay possible; Ray's count of free resources lags
_REMINDER_SECONDS = 60.0
_DASHBOARD_SECONDS = 90.0  # a cluster's may still be starting


class Driver:
    def __init__(self, job: Job, recorder: Recorder, controls: Controls, embedded: bool) -> None:
        self.job, self.recorder, self.controls, self.embedded = job, recorder, controls, embedded
        self.stages = job.recipe.parallel.pipeline
        self.fleet = Fleet(needs_of(job, recorder.folder.place, controls.token, embedded), self.stages)
        self.watchdog, self.retries = Watchdog(job.recipe.train.hang_timeout), Retries()
        self.failures: list[Failure] = []
        self.snapshot: FoundSnapshot | None = None
        self.precision: str | None = None
        self.broken_epoch = 0  # a placement that lost a group, whether or not Ray Train knows yet
        self.gauges, self._dashboard_expected_until = Gauges(recorder), time.monotonic() + _DASHBOARD_SECONDS

    def run(self) -> None:
        """Returns when the run is complete or was asked to stop, with its state in a checkpoint."""
        needs, most = self.fleet.needs, self.controls.replicas[1] * self.stages
        with contextlib.ExitStack() as stack:
            stack.callback(self.fleet.close)
            self.fleet.refresh(self.controls.replicas[1], now=True)
            self.channel = Channel(needs.run)
            stack.callback(self.channel.close)
            self.recorder.log.mirror = self.channel.print
            stack.callback(setattr, self.recorder.log, "mirror", None)
            aggregator = self.channel.aggregator
            self.workers = Workers(aggregator, needs.run, needs.resources, self.stages, most, not self.embedded)
            stack.callback(self.workers.close, patience=10)
            stack.callback(self.channel.order, start=None, closing=True)
            while not self.recorder.complete and (warm := self._gather()):
                launch = self._start(warm)
                self._watch(launch)
                self._wind_down(launch)
            self._persist()

    def _pump(self) -> None:
        """Take in whatever has happened. Every wait of the driver goes through here."""
        for generation, message in self.channel.receive():
            if generation != self.channel.orders.generation:
                continue
            if isinstance(message, Failure):
                self.failures.append(message)
            elif isinstance(message, Saved):
                self.recorder.saved(message)
            elif isinstance(message, Notice):
                self.recorder.once(message.event, f"warning: {message.text}", cause=message.text)
            else:
                self.watchdog.saw_iteration(message["iteration_ms"] / 1000, time.monotonic())
                self.recorder.record(message)
        if self.workers.error:
            raise RunError(f"Ray Train failed: {self.workers.error}")
        self.controls.poll()
        self.recorder.tick()
        self.gauges.publish()
        self._find_dashboard()
        self.fleet.refresh(self.controls.replicas[1])
        for node, error in self.fleet.refused.items():
            if not self.channel.orders.generation:
                raise error
            self.recorder.once("node_refused", f"warning: {error}", node=node, cause=str(error))

    def _find_dashboard(self) -> None:
        if time.monotonic() < self._dashboard_expected_until and (address := dashboard_address()):
            self._dashboard_expected_until = 0.0
            self.recorder.event("dashboard", f"dashboard: http://{address}", url=f"http://{address}")

    def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._pump()

    def _gather(self) -> dict[str, Warm] | None:
        """Wait until every rank group is up on a node that is ready. None if the run is to stop instead."""
        channel, fleet, reminded, began = self.channel, self.fleet, None, time.monotonic()
        while not self.controls.stop:
            fewest, most = self.controls.replicas
            nodes = fleet.choose(most, warm=True) if channel.orders.generation else ()
            if len(nodes) < fewest * self.stages:  # else a node that is still getting ready can join later
                nodes = fleet.choose(most, warm=False)
            placement = channel.orders.placement
            if len(nodes) < fewest * self.stages:
                if reminded is None or time.monotonic() - reminded > _REMINDER_SECONDS:
                    reminded = time.monotonic()
                    self.recorder.waiting(len(nodes) // self.stages, fewest, self.stages, fleet.needs.resources)
                    self._persist()
            elif placement is None or placement.nodes != nodes or placement.epoch == self.broken_epoch:
                fleet.held = Counter(nodes)
                channel.order(placement=Placement(placement.epoch + 1 if placement else 1, nodes))
            elif cause := channel.lost:
                fleet.held, self.broken_epoch = fleet.held if channel.groups else Counter(), placement.epoch
                self._fault(Failure("group" if set(nodes) <= fleet.members.keys() else "node", None, cause))
            elif [group.state for group in channel.groups] == ["idle"] * len(nodes):
                warm = {node: each for node in nodes if node in fleet.members and (each := fleet.members[node].warm)}
                if warm.keys() == set(nodes) and self._call_roll(set(nodes)):
                    return warm
            if reminded is None and time.monotonic() - began > _REMINDER_SECONDS:
                self.recorder.log.line(
                    f"still starting: {len(channel.groups)} of {len(nodes)} rank groups are up, and "
                    f"{len(set(fleet.choose(most, warm=True)))} of {len(set(nodes))} nodes are ready"
                )
                began = time.monotonic()
            channel.order(most_groups=most * self.stages)
            self._pump()
        return None

    def _call_roll(self, nodes: set[str]) -> bool:
        """Find the state to go on from. False if one of these nodes did not answer."""
        found = roll_call(self.fleet, self.recorder.iteration)
        self.snapshot = found if found and found.iteration >= self.recorder.last_checkpoint else None
        self.fleet.refresh(self.controls.replicas[1], now=True)
        return all(node in self.fleet.members and self.fleet.members[node].answers for node in nodes)

    def _peers(self, nodes: list[str]) -> dict[str, str]:
        members = {node: member for node, member in self.fleet.members.items() if member.answers}
        return choose_peers(nodes, sorted(members), self.fleet.draining | (set(nodes) - members.keys()))

    def _start(self, warm: dict[str, Warm]) -> Launch:
        job, recipe, fleet, groups = self.job, self.job.recipe, self.fleet, self.channel.groups
        nodes, device = [group.node for group in groups], fleet.needs.device
        layout = Layout(recipe.parallel.tensor, self.stages, len(groups) // self.stages)
        facts = {node: each.facts for node, each in warm.items()}
        self.precision = choose_precision(self.precision or recipe.train.precision, device, list(facts.values()))
        memory = min(
            min((gpu["memory"] for gpu in facts[node]["gpus"]), default=0)
            or fleet.members[node].free_memory // (nodes.count(node) * layout.tp)
            for node in warm
        )
        restore: SavedState | None = self.snapshot.state if self.snapshot else self.recorder.newest_state()
        peers, generation = self._peers(nodes), self.channel.orders.generation + 1
        launch = job.launch(
            layout, device, self.precision, memory, len(warm), restore=restore,
            last_checkpoint=self.recorder.last_checkpoint,
            snapshots=snapshots_fit(job, layout, nodes, peers, fleet), generation=generation,
            attempt=f"{self.controls.token[:8]}-{generation}",
        )  # fmt: skip
        seats = seat_ranks(groups, layout.tp, fleet, warm, self.snapshot.paths if self.snapshot else {})
        for seat in seats:
            ranks = nodes.count(seat.node) * layout.tp
            facts[seat.node] = facts[seat.node] | {
                "ranks": ranks,
                "threads": seat.threads,
                "stated_threads": stated_threads(),
            }
        self.recorder.begin(launch, facts)
        if warning := memory_warning(launch, memory):
            self.recorder.once("memory_short", warning, available_bytes=memory)
        holders = self.snapshot.holders(fleet.draining) if self.snapshot else {}
        start = Start(launch, seats, {node: each.server for node, each in warm.items()}, holders)
        self._forget(self.snapshot.generation if self.snapshot else 0, generation)
        self.failures = []
        self.channel.order(
            generation=generation, start=ray.put(start), finish=None, peers=peers, keepers=self._keepers()
        )
        return launch

    def _keepers(self) -> dict[str, object]:
        return {node: member.keeper for node, member in self.fleet.members.items()}

    def _forget(self, oldest: int, newest: int) -> None:
        for member in self.fleet.members.values():
            member.keeper.keep_only.remote(oldest, newest)

    def _watch(self, launch: Launch) -> None:
        """Until the ranks have finished or one has failed."""
        channel, fleet = self.channel, self.fleet
        nodes = [group.node for group in channel.groups]
        hosts = {node: fleet.members[node] for node in nodes}
        stage, steady = "starting", time.monotonic()
        while not self.failures:
            self._pump()
            groups = [group for group in channel.groups if group.generation == launch.generation]
            states = {group.state for group in groups} if len(groups) == len(nodes) else {"idle"}
            if stage == "starting" and "idle" not in states:
                stage = "loading"
                self.recorder.layout(
                    [(group.node, group.pid, {r: s.pid for r, s in group.ranks.items()}) for group in groups]
                )
            if stage == "loading" and states <= {"running", "finished"}:
                stage = "running"
                self.recorder.running()
            if stage == "running" and groups and (not launch.snapshots or all(group.secured for group in groups)):
                stage = "secured"  # nothing older is needed any more
                self._forget(0, launch.generation)
                fleet.release({*nodes, *channel.orders.peers.values(), *fleet.choose(self.controls.replicas[1], False)})
            if states == {"finished"}:
                return
            if channel.lost or any(member.gone.is_set() for member in hosts.values()):
                self.failures.append(
                    Failure("group" if channel.lost else "crash", None, channel.lost or "a keeper died")
                )
            elif channel.is_fresh and (hang := self.watchdog.check(groups, time.monotonic())):
                self.failures.append(hang)
            if len(fleet.choose(self.controls.replicas[1], warm=True)) <= len(nodes):
                steady = time.monotonic()
            self._plan_change(nodes, can_grow=time.monotonic() - steady > _SETTLE_SECONDS)

    def _plan_change(self, nodes: list[str], can_grow: bool) -> None:
        """Ask the ranks to finish the iteration in hand, if the run should stop or take another shape."""
        fleet, most = self.fleet, self.controls.replicas[1]
        peers, leaving = self._peers(nodes), sorted(fleet.draining & set(nodes))
        self.channel.order(peers=peers, keepers=self.channel.orders.keepers | self._keepers())
        if self.controls.stop:
            reason = self.controls.stop
        elif leaving:
            reason = f"node {fleet.name(leaving[0])} is draining"
        elif len(nodes) > most * self.stages or can_grow:
            reason = f"a resize to {most} replicas was requested" if self.controls.resized else "more nodes are ready"
        else:
            return
        finish = Finish(checkpoint=bool(self.controls.stop) or any(node not in peers for node in leaving))
        if self.channel.orders.finish in (None, Finish(False)) and self.channel.orders.finish != finish:
            self.recorder.planned(reason)
            self.controls.resized = False
            self.channel.order(finish=finish)

    def _wind_down(self, launch: Launch) -> None:
        """End the generation's ranks, hear everything that they did, and judge any fault."""
        channel, placement = self.channel, self.channel.orders.placement
        assert placement is not None
        failed, names = bool(self.failures), {node: self.fleet.name(node) for node in placement.nodes}
        channel.order(start=None)

        def unheard() -> list[int]:
            idle = {group.index for group in channel.groups if group.state == "idle"}
            return [index for index in range(len(placement.nodes)) if index not in idle]

        def stopping() -> bool:
            return any(group.state == "stopping" and group.silent_s < _WIND_DOWN_SECONDS for group in channel.groups)

        # Once Ray Train has given up, a group that has not wound down in a moment never will.
        self._until(lambda: not unheard() or bool(channel.lost), _WIND_DOWN_SECONDS)
        self._until(lambda: not stopping() or bool(channel.lost), math.inf)  # each group has a limit of its own
        self._until(lambda: len(unheard()) <= 1, 1.0)
        if unheard():
            self.broken_epoch = placement.epoch
            if not any(failure.kind in ("error", "device") for failure in self.failures):  # the first cause is kept
                cause = channel.lost or f"rank group {unheard()[0]} does not answer"
                self.failures.append(Failure("group", None, cause))
        if self.recorder.complete:
            return
        self._call_roll(set())
        for node in names if unheard() else ():
            if node not in self.fleet.members or not self.fleet.members[node].answers:
                self.failures.append(Failure("node", None, f"node {names[node]} was lost"))
        if failed:
            failure = root_cause(self.failures)
            if failure.kind == "damaged" and launch.restore and launch.restore.folder:
                self.recorder.damaged(launch.restore.progress.iteration, failure.cause)
                return
            where = None if failure.rank is None else placement.nodes[failure.rank // launch.layout.tp]
            if where and failure.kind == "device":
                failure = replace(
                    failure, cause=f"the GPU or the driver of node {names[where]} failed: {failure.cause}"
                )
            self._fault(replace(failure, kind="passing") if failure.kind == "damaged" else failure, where)

    def _fault(self, failure: Failure, node: str | None = None) -> None:
        verdict = self.retries.verdict(failure, self.recorder.furthest)
        self.recorder.fault(failure, describe(failure), node, fatal=verdict is not None)
        if verdict:
            if failure.kind != "storage":
                self._persist()
            self.recorder.folder.checkpoints.remove_unfinished()
            raise RunError(
                f"{verdict} The traceback is in {self.recorder.folder.events}." if failure.traceback else verdict
            )

    def _persist(self) -> None:
        """While no ranks run, a snapshot that is newer than the last checkpoint becomes one."""
        if self.recorder.iteration <= self.recorder.last_checkpoint:
            return
        self._call_roll(set())
        if self.snapshot and self.snapshot.iteration > self.recorder.last_checkpoint:
            try:
                shards = self.snapshot.persist(self.fleet, self.recorder.folder.checkpoints, self.controls.token[:8])
            except (RayError, KeyError) as error:
                self.recorder.log.line(
                    f"warning: the last snapshot could not be saved: {getattr(error, 'cause', error)}"
                )
            else:
                self.recorder.commit(self.snapshot.state.progress, shards)
