"""The control loop: observe the cluster, tell the controller, and carry out what it decides."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator

import ray
from ray.exceptions import RayError

from packtrain.checkpoint.state import DamagedState, Shard, state_bytes
from packtrain.cluster.channel import Channel
from packtrain.cluster.orders import Answered
from packtrain.cluster.ray_internals import forwards_actors_output
from packtrain.cluster.ray_train import Workers
from packtrain.driver.launching import Launcher, needs_of
from packtrain.driver.requests import Requests
from packtrain.driver.serving import step_supply
from packtrain.driver.watchers import Watchers
from packtrain.elastic import actions, events
from packtrain.elastic.controller import step
from packtrain.elastic.state import ControllerSettings, ControllerState, Lifecycle
from packtrain.errors import CacheError, Divergence, RunError
from packtrain.layout.host_memory import offloaded_activations, offloaded_bytes
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.ranks import Layout
from packtrain.node.launch import last_iteration
from packtrain.node.messages import Failure, FailureKind, Notice, Saved, Scored
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.recipe import Recipe
from packtrain.runs.recorder import Recorder
from packtrain.runs.steering.controls import Controls
from packtrain.storage.retries import is_transient
from packtrain_models.config import ModelConfig


def _offloaded_activations(recipe: Recipe, config: ModelConfig) -> int:
    """Return the host memory, in bytes, that the offloaded activations of one replica take.

    Samples that need offloading are long, so `auto` comes to micro-batches of one.
    """
    layout = Layout.of(recipe.parallel, recipe.parallel.replicas[0])
    micro = 1 if recipe.batch.micro_size == "auto" else recipe.batch.micro_size
    width = BYTES_PER_VALUE.get(recipe.train.precision, 2)
    return int(layout.tensor * layout.context * sum(offloaded_activations(recipe, config, layout, micro, width)))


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
        self._workers: Workers | None = None
        first = recorder.checkpoints.iteration + 1
        recipe = prepared.recipe.at(first)
        self._parallel = parallel = recipe.parallel
        hang_timeout = prepared.recipe.train.hang_timeout
        settings = ControllerSettings(
            tensor=parallel.tensor,
            stages=parallel.context * parallel.pipeline,
            fewest_replicas=parallel.replicas[0],
            iterations=last_iteration(prepared.data.iterations, prepared.next_restart(first), prepared.source),
            state_bytes=state_bytes(prepared.config.parameters),
            offload_bytes=offloaded_bytes(prepared.config.parameters) if recipe.memory.offload else 0,
            activation_bytes=_offloaded_activations(recipe, prepared.config)
            if self.fleet.needs.device == "cuda"
            else 0,
            driver_node=ray.get_runtime_context().get_node_id(),
            global_size=prepared.recipe.largest_batch,
            hang_timeout=None if isinstance(hang_timeout, str) else hang_timeout,
            storage_timeout=prepared.recipe.checkpoint.storage_timeout,
            autoscaled=self.fleet.needs.autoscaled,
            first_node=controls.token,
            step=parallel.expert,
            context=parallel.context,
        )
        self.state = ControllerState(settings, parallel.replicas, now=time.monotonic(), since=time.monotonic())

    def run(self) -> None:
        """Run the control loop until the run ends, is stopped, or reaches a phase that needs other ranks.

        It returns with the state in a checkpoint.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self.fleet.close)
            self.channel = Channel(self.fleet.needs.run)
            stack.callback(self.channel.close)
            self.recorder.log.mirror = None if forwards_actors_output() else self.channel.print
            stack.callback(setattr, self.recorder.log, "mirror", None)
            self._supply = step_supply(self.recorder, self._requests, self.channel)
            stack.callback(self._supply.close)
            self._handle(self._observe())  # the agents start while Ray Train does
            self._start_ray_train()
            stack.callback(lambda: self._workers.close(patience=10) if self._workers else None)
            stack.callback(self.channel.order, start=None, closing=True)
            while self.state.lifecycle != Lifecycle.ENDED:
                self._handle(self._receive())
                self._watch_ray_train()
                self._handle(self._observe())
                self._publish()

    def _start_ray_train(self) -> None:
        if self._workers is None and self.state.requested_groups:
            needs = self.fleet.needs
            most_groups = self.state.requested_groups
            self._workers = Workers(
                self.channel.aggregator, needs.run, needs.resources, self._parallel, most_groups, not self.embedded
            )

    def _watch_ray_train(self) -> None:
        """Deal with a failure of Ray Train's controller.

        Its workers die with it, and the next placement gets a new controller.
        """
        if (workers := self._workers) and workers.error:
            if (loss := workers.loss) is None:
                raise RunError(f"Ray Train failed: {workers.error}")
            workers.close(patience=0)
            self._workers = None
            if self.state.placement and not self.state.placement_is_broken:
                self.channel.lose(self.state.placement.epoch, loss)
            elif not self.state.placement:  # a waiting run needs one, to ask the autoscaler for nodes
                self._start_ray_train()

    def _handle(self, observed: Iterator[events.Event]) -> None:
        pending = deque(observed)
        while pending:
            self.state, to_do = step(self.state, pending.popleft())
            for action in to_do:
                if answer := self._perform(action):
                    pending += [self._progress(), events.NodesSeen(self.fleet.observe(fresh=True)), answer]

    def _receive(self) -> Iterator[events.Event]:
        """Wait a moment for what the ranks send. This is the loop's only wait."""
        for generation, message in self.channel.receive(hurried=self.state.lifecycle == Lifecycle.STOPPING_RANKS):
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
                    yield events.IterationTimed(message["iteration_ms"] / 1000)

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
        yield self.channel.groups_seen()
        yield events.NodesSeen(self.fleet.observe())
        yield events.TimePassed(time.monotonic())

    def _progress(self) -> events.ProgressSeen:
        iterations = self.recorder.iterations
        checkpoints = self.recorder.checkpoints
        pending = None if checkpoints.is_settled else checkpoints.promised  # first, since the writer's thread moves on
        return events.ProgressSeen(iterations.last, iterations.furthest, checkpoints.iteration, pending)

    def _publish(self) -> None:
        self.recorder.publish()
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
            case actions.RequestGroups(count):
                channel.order(most_groups=count)
            case actions.PlaceWorkers(placement):
                channel.order(placement=placement)
                self._start_ray_train()
            case actions.StartRanks(generation=generation, partners=partners):
                start = self.launcher.prepare(action)
                anew = {"start": ray.put(start), "calls": (), "finish": None}
                channel.order(generation=generation, partners=partners, agents=fleet.actors(), **anew)
                self._supply.begin(start.launch)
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
            case actions.RecordWaiting(replicas, fewest):
                recorder.note_waiting(True)
                generations.waiting(replicas, fewest, self.state.settings.stages, fleet.needs.resources)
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
