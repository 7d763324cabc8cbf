"""The control loop: observe the cluster, tell the controller, and carry out what it decides."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator

import ray
from ray.exceptions import RayError

from packtrain.checkpoint.state import DamagedState, Shard
from packtrain.cluster.channel import Channel
from packtrain.cluster.demand import Demand
from packtrain.cluster.orders import Answered
from packtrain.cluster.rank_groups import RankGroups
from packtrain.cluster.ray_internals import forwards_actors_output
from packtrain.driver.launching import Launcher, needs_of
from packtrain.driver.requests import Requests
from packtrain.driver.serving import step_supply
from packtrain.driver.settings import controller_settings, replicas_at_first
from packtrain.driver.watchers import Watchers
from packtrain.elastic import actions, events
from packtrain.elastic.checkpoint_clock import CheckpointClock
from packtrain.elastic.controller import step
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.watchdog import SHORTEST_TIMEOUT
from packtrain.errors import CacheError, Divergence
from packtrain.layout.choice import BatchShape
from packtrain.layout.devices import Devices
from packtrain.layout.ranks import Layout
from packtrain.node.messages import Failure, FailureKind, Notice, Saved, Scored
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs.lessons import read_lessons, write_lessons
from packtrain.runs.recorder import Recorder
from packtrain.runs.rescue.permit import RescuePermit
from packtrain.runs.steering.controls import Controls
from packtrain.storage.retries import is_transient


class Driver:
    def __init__(
        self,
        prepared: PreparedRun,
        recorder: Recorder,
        controls: Controls,
        requests: Requests,
        watchers: Watchers,
        embedded: bool,
    ) -> None:
        self._requests = requests
        self.recorder = recorder
        self.controls = controls
        self.embedded = embedded
        self.launcher = Launcher(prepared, recorder, needs_of(prepared, recorder, controls.token, embedded), embedded)
        self.fleet = self.launcher.fleet
        self._watchers = watchers
        self._saving_snapshot = False
        needs = self.fleet.needs
        self._permit = RescuePermit(recorder, needs.rescue)
        self._demand = None if embedded else Demand(str(needs.folder), needs.resources, needs.accelerators)
        self._recipe = prepared.recipe
        self._parallel = prepared.recipe.at(recorder.checkpoints.iteration + 1).parallel
        now = time.monotonic()
        self.state = ControllerState(
            controller_settings(prepared, recorder, needs),
            replicas_at_first(self._parallel, needs.device, embedded),
            now=now,
            since=now,
            lessons=read_lessons(needs.folder),
            clock=CheckpointClock(now, recorder.checkpoints.iteration, now),
        )

    def run(self) -> None:
        """Run the control loop until the run ends, is stopped, or reaches a phase that needs other ranks.

        It returns with the state in a checkpoint. After an error that the controller did not decide on, such as the
        loss of the cluster's head, the nodes save their newest snapshot by themselves.
        """
        needs_a_rescue = False
        try:
            with contextlib.ExitStack() as stack:
                self._open(stack)
                try:
                    self._loop()
                except Exception:
                    if self.state.lifecycle != Lifecycle.ENDED:
                        self.fleet.let_the_rescuers_go(dismiss=False)
                        needs_a_rescue = True
                    raise
            self.recorder.writer.drain(self.state.settings.storage_timeout)  # the last manifest may be on its way
        finally:
            if not needs_a_rescue:
                self.fleet.let_the_rescuers_go(dismiss=True)
                self._permit.revoke()

    def _open(self, stack: contextlib.ExitStack) -> None:
        needs = self.fleet.needs
        stack.callback(self.fleet.close)
        self.channel = Channel(needs.run)
        stack.callback(self.channel.close)
        self.fleet.wake = self.channel.wake
        self.recorder.log.mirror = None if forwards_actors_output() else self.channel.print
        stack.callback(setattr, self.recorder.log, "mirror", None)
        self._supply = step_supply(self.recorder, self._requests, self.channel)
        stack.callback(self._supply.close)
        if self._demand:
            stack.callback(self._demand.close)
        self._groups = RankGroups(needs.run, needs.resources, self.channel.aggregator, self.channel.wake)
        stack.callback(lambda: self._groups.close(answering=frozenset(self.state.used_groups)))
        stack.callback(self.channel.order, start=None, closing=True)
        self.channel.order(group_size=self.state.settings.group_size)

    def _loop(self) -> None:
        self._handle(self._observe())
        while self.state.lifecycle != Lifecycle.ENDED:
            self._handle(self._receive())
            self._handle(self._observe())
            self._publish()

    def _handle(self, observed: Iterator[events.Event]) -> None:
        pending = deque(observed)
        while pending:
            self.state, to_do = step(self.state, pending.popleft())
            for action in to_do:
                if answer := self._perform(action):
                    pending += [self._progress(), self._nodes_seen(fresh=True), answer]
        has_patience = self.state.watchdog.timeout(self.state.settings.hang_timeout) >= SHORTEST_TIMEOUT
        is_steady = self.state.lifecycle == Lifecycle.TRAINING and has_patience
        self.channel.order(groups=self._groups.numbers, ready_nodes=self.fleet.ready_nodes(), is_steady=is_steady)

    def _nodes_seen(self, fresh: bool = False) -> events.NodesSeen:
        return events.NodesSeen(self.fleet.observe(self._groups.reserved, fresh))

    def _receive(self) -> Iterator[events.Event]:
        """Wait a moment for what the ranks send. This is the loop's only wait."""
        is_stopping = self.state.lifecycle == Lifecycle.STOPPING_RANKS
        for generation, message in self.channel.receive(self.recorder.iterations.stored, hurried=is_stopping):
            if isinstance(message, Failure):
                yield events.RankFailed(generation, message)
            elif generation != self.state.generation:
                continue
            elif isinstance(message, Saved):
                self.recorder.add_shard(message)
            elif isinstance(message, Answered):
                self._supply.add(message)
            elif isinstance(message, Scored):
                self.recorder.generations.scored(message)
            elif isinstance(message, Notice):
                self.recorder.events.add_once(message.event, f"warning: {message.text}", cause=message.text)
            else:
                self.recorder.add_record(message, self._supply.count_the_recorded)
                if message["tokens"]:  # one that `data.skip` passes over takes no time
                    yield events.IterationTimed(message["iteration_ms"] / 1000, self._is_typical(message["iteration"]))

    def _is_typical(self, iteration: int) -> bool:
        """Return whether this iteration has the batch that the layout's time was predicted for."""
        shape = self.state.shape
        phase = self._recipe.at(iteration)
        return bool(shape and phase.data.sources and BatchShape.of(phase) == shape.choice.shape)

    def _observe(self) -> Iterator[events.Event]:
        self.controls.stop = self.controls.stop or self._requests.stop
        yield from self.controls.poll()
        yield from self._supply.poll(self.state.lifecycle == Lifecycle.TRAINING)
        progress = self._progress()
        yield progress
        if self._saving_snapshot and progress.pending_checkpoint is None:
            self._saving_snapshot = False
            yield events.SnapshotSaved()
        yield events.StorageSeen(self.recorder.writer.stalled_for, self.recorder.backlog_bytes)
        yield events.StragglersSeen(self.recorder.generations.stragglers.slowdowns)
        yield self.channel.groups_seen(self._groups.lost())
        yield self._nodes_seen()
        yield events.TimePassed(time.monotonic())

    def _progress(self) -> events.ProgressSeen:
        iterations = self.recorder.iterations
        checkpoints = self.recorder.checkpoints
        pending = None if checkpoints.is_settled else checkpoints.promised  # first, since the writer's thread moves on
        return events.ProgressSeen(
            iterations.last, iterations.furthest, checkpoints.iteration, pending, self.recorder.is_out_of_patience
        )

    def _publish(self) -> None:
        self.recorder.publish()
        if self.state.generation:
            self._permit.renew(self.fleet.rescuers(), self.state.distrusted)
        if self.state.lifecycle != Lifecycle.SAVING_SNAPSHOT:  # a run that saves a snapshot while it waits still waits
            self.recorder.note_waiting(self.state.lifecycle == Lifecycle.WAITING_FOR_NODES)
        self._watchers.poll()

    def _perform(self, action: actions.Action) -> events.Event | None:
        """Carry out one of the controller's actions, and return the event that answers it, if there is one."""
        fleet = self.fleet
        channel = self.channel
        recorder = self.recorder
        generations = self.recorder.generations
        match action:
            case actions.StartAgent(node, prepare):
                fleet.start_agent(node, prepare)
            case actions.EndAgent(node):
                fleet.end_agent(node)
            case actions.RequestGroups(count) if self._demand:
                self._demand.set(count)
            case actions.StartGroup(number, node, place):
                self._groups.start(number, node, self._role_at(place))
            case actions.EndGroup(number):
                self._groups.end(number)
            case actions.StartRanks():
                self._start_ranks(action)
            case actions.RequestCheckpoint(after):
                recorder.checkpoints.asked_after = after
                channel.order(checkpoint_after=after)
            case actions.StoreLessons(lessons):
                recorder.writer.submit(lambda: write_lessons(recorder.folder.location, lessons))
            case actions.SetPartners(partners):
                channel.order(partners=partners, agents=channel.orders.agents | fleet.actors())
            case actions.FinishIteration(finish, reason):
                if reason:
                    generations.planned_change(reason)
                self._supply.pause()
                channel.order(finish=finish)
            case actions.StopRanks():
                self._supply.pause()
                channel.order(start=None)
            case actions.ListSnapshots():
                return events.SnapshotsListed(fleet.list_snapshots())
            case actions.SaveSnapshot():
                self._save_snapshot(action)
            case actions.FreeSnapshots(newest, spared):
                fleet.free_snapshots(newest, spared)
            case actions.SetCheckpointAside(iteration, cause):
                recorder.checkpoints.go_back(iteration, cause)
            case actions.RecordWaiting():
                self._record_waiting(action)
            case actions.RecordSlowStart(text):
                recorder.log.line(text)
            case actions.RecordLayout(groups):
                generations.layout(groups)
            case actions.RecordTraining():
                generations.training()
            case actions.RecordFault(failure, node, fatal):
                generations.fault(failure, node, fatal)
            case actions.RecordRefusal(node, cause):
                recorder.events.add("node_refused", f"warning: {cause}", node=node, cause=cause)
            case actions.RecordSetAside(node, name, cause, seconds):
                generations.set_aside(node, name, cause, seconds)
            case actions.RecordNoPartner(name):
                generations.no_partner(name)
            case actions.RecordStorage(away):
                recorder.note_storage(away)
            case actions.GiveUpOnStorage():
                raise recorder.storage_error()
            case actions.End(error, failure) if error:
                raise self._last_error(error, failure)
        return None

    def _role_at(self, place: int) -> str:
        """Describe a new rank group for the dashboard. Ray never renames an actor, so this holds only at first."""
        parallel = self._parallel
        first, *others = Layout.of(parallel, 1).ranks_of_group(place)
        ranks = f"ranks={first}-{others[-1]}" if others else f"ranks={first}"
        if parallel.devices:
            return f"at first {ranks}"
        position = Layout.of(parallel, self.state.replicas[1]).place_of(first)
        return f"at first replica={position['data'].rank}, stage={position['pipeline'].rank}, {ranks}"

    def _start_ranks(self, order: actions.StartRanks) -> None:
        if self._parallel.devices and order.generation == 1:
            self._warn_of_the_smallest_size(order.shape.devices)
        start = self.launcher.prepare(order)
        self.channel.order(
            generation=order.generation,
            placement=tuple(group.number for group in order.groups),
            start=ray.put(start),
            calls=(),
            finish=None,
            checkpoint_after=0,
            partners=order.partners,
            agents=self.fleet.actors(),
        )
        self._supply.begin(start.launch)

    def _warn_of_the_smallest_size(self, devices: Devices) -> None:
        if problem := self.state.chooser.smallest_size_problem(devices):
            self.recorder.events.add_once("smallest_size", f"warning: {problem}", cause=problem)

    def _record_waiting(self, waiting: actions.RecordWaiting) -> None:
        settings = self.state.settings
        needs = self.fleet.needs
        group = ", ".join(f"{amount} {name}" for name, amount in needs.resources.items())
        replica = settings.stages * settings.group_size
        if waiting.reason:
            lack = waiting.reason
        elif settings.chooses_its_layout:
            lack = (
                f"the cluster has room for {waiting.replicas * replica} devices and parallel.devices needs at least "
                f"{waiting.fewest * replica}"
            )
        else:
            lack = (
                f"the cluster has room for {waiting.replicas} replicas and parallel.data needs at least "
                f"{waiting.fewest} ({waiting.fewest * settings.stages} rank groups, each {group} on one node)"
            )
        if needs.accelerators:
            present = ", ".join(sorted(self.fleet.accelerator_types())) or "none"
            lack += f"; parallel.accelerators allows {', '.join(needs.accelerators)}, and the nodes have {present}"
        elif settings.keeps_to_one_kind and self.state.device_kind:
            lack += f"; an exact run keeps to its kind of device ({self.state.device_kind.rstrip(' /')})"
        self.recorder.generations.waiting(lack, waiting.replicas, waiting.fewest)

    def _save_snapshot(self, action: actions.SaveSnapshot) -> None:
        save = self.fleet.snapshot_saver(action.snapshot, action.holders, self.recorder.folder.checkpoints)

        def shards() -> list[Shard] | None:
            try:
                return save()
            except (RayError, KeyError, DamagedState, OSError) as error:
                if isinstance(error, OSError) and is_transient(error):
                    raise
                self.recorder.log.line(f"warning: the last snapshot could not be saved: {error}")
                return None

        self._saving_snapshot = True
        self.recorder.commit(action.snapshot.state.progress, shards)

    def _last_error(self, error: Exception, failure: Failure | None) -> Exception:
        recorder = self.recorder
        recorder.writer.submit(recorder.folder.checkpoints.remove_unfinished)
        if failure and failure.kind in (FailureKind.CACHE, FailureKind.DIVERGED):
            recorder.wait_for_storage(self.state.settings.storage_timeout)
            if failure.kind == FailureKind.CACHE:
                return CacheError(str(error))
            checkpoint = recorder.checkpoints.return_to_last_good(failure.last_update)
            # The last update is not to be trusted, since every gradient after it was not finite.
            last_good = max(failure.last_update - 1, 0)
            is_rolled_back = recorder.steps.step_to_return_to(last_good) is not None
            return Divergence(f"{failure}." if is_rolled_back else f"{error} {checkpoint}", last_good)
        return error
