"""The one writer of a run folder: metrics, events, checkpoints' manifests, the summary, and the log beside them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from packtrain.checkpoint.state import Progress, SavedState, Shard
from packtrain.credentials import redact
from packtrain.data.cache import cache_root
from packtrain.engine.messages import Failure, Launch, Saved
from packtrain.errors import InputError, RunError
from packtrain.metrics.log import Log, iteration_line
from packtrain.metrics.records import Record
from packtrain.metrics.stragglers import StragglerWatch
from packtrain.recipe.layout import describe_batch
from packtrain.runs.claim import Claim
from packtrain.runs.folder import RunFolder
from packtrain.runs.job import Job
from packtrain.runs.journal import Journal
from packtrain.runs.tally import Tally
from packtrain.tracking.relay import Relay


class Recorder:
    """A state is only ever restored or committed once its iteration is in metrics.jsonl, so that has no gaps."""

    def __init__(
        self, job: Job, folder: RunFolder, claim: Claim, log: Log, offer: Callable[[Record], None], accept_changes: bool
    ) -> None:
        self.job, self.folder, self.log, self._claim, self._offer = job, folder, log, claim, offer
        self._previous = folder.read_summary()
        self._passed_over: list[tuple[int, str]] = []
        self._checkpoint = next(folder.checkpoints.newest_first(lambda *damage: self._passed_over.append(damage)), None)
        if self._passed_over and self._checkpoint is None:
            raise InputError(self._nothing_left(*self._passed_over[0]))
        if self._previous is None and self._checkpoint is None and folder.metrics.size():
            raise InputError(f"{folder.metrics} was not written by Packtrain; set run.dir to a new folder")
        self._changes = job.changes_since(self._checkpoint, accept_changes) if self._checkpoint else []
        self.iteration = self.furthest = self.last_checkpoint  # the last in metrics.jsonl; the last ever trained
        self._idle = self.complete
        self._tally = Tally()
        self._launch: Launch | None = None
        self._early: dict[int, Record] = {}
        self._shards: dict[Progress, dict[int, Shard]] = {}
        self._said: set[str] = set()
        self._nodes: dict[str, Any] = {}
        self.latest: Record | None = None
        self.stragglers = StragglerWatch()

    @property
    def last_checkpoint(self) -> int:
        return self._checkpoint.iteration if self._checkpoint else 0

    @property
    def complete(self) -> bool:
        return self.last_checkpoint >= self.job.data.iterations

    def newest_state(self) -> SavedState | None:
        return self._checkpoint.state if self._checkpoint else None

    def __enter__(self) -> Recorder:
        job, folder, config = self.job, self.folder, self.job.config
        if self._idle:
            self.log.line(f"{folder.place} is at iteration {self.iteration} already; raise train.iterations to go on")
            if self._previous and self._previous["state"] != "finished":  # its driver died at the very end
                folder.write_summary(self._previous | {"state": "finished", "iteration": self.iteration})
            return self
        self._metrics, self._events = Journal(folder.metrics), Journal(folder.events)
        if self._previous is None and folder.recipe.size() is not None:  # the user's own, comments and all
            folder.recipe.copy_to(folder.place / "recipe.original.yaml")
        folder.recipe.write(job.recipe.to_yaml().encode())
        for name, content in job.tokenizer_files().items():
            (folder.tokenizer / name).write(content)
        self.event("start", f"run: {folder.place}", iteration=self.iteration + 1, driver_pid=self._claim.holder["pid"])
        self.log.line(
            f"model: {config.model_type}, {config.parameter_count:,} parameters, {config.num_hidden_layers} layers, "
            f"hidden {config.hidden_size}, vocabulary {config.vocab_size}"
        )
        for iteration, problem in self._passed_over:
            self._set_aside(iteration, problem)
        for iteration in folder.checkpoints.remove_unfinished():
            text = f"warning: the checkpoint of iteration {iteration} is half written and is passed over"
            self.event("checkpoint_damaged", text, iteration=iteration, cause="half written")
        if self._changes:
            self.event("recipe_changed", f"accepted: {'; '.join(self._changes)}", changes=self._changes)
        if last := self._metrics.last():
            self.iteration = max(self.iteration, last["iteration"])
        if self._previous and self._previous["state"] == "running":
            self._tally.interrupt("the last driver was lost", since=last["time"] if last else None)
            self.event("fault", "fault: the last driver was lost", kind="driver", cause="the last driver was lost")
        self._summarise("running")
        self._relay = Relay(job.recipe, folder.place, cache_root().parent)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._idle:
            return
        state = "failed" if isinstance(error, Exception) else "finished" if self.complete else "stopped"
        try:
            with contextlib.suppress(*(OSError, RunError) if error else ()):  # the first error is the one to show
                self._claim.check(now=True)
                summary = self._summarise(state, redact(str(error)) if state == "failed" else None)
                self._relay.close(state)
                self.tick()
                text = (
                    f"{state} at iteration {self.iteration} (last checkpoint: {self.last_checkpoint or 'none'}): "
                    f"{summary['tokens']:,} tokens in {summary['wall_s']:.1f} s, goodput {summary['goodput']:.1%}, "
                    f"{summary['faults']} faults, {summary['repeated_iterations']} iterations repeated"
                )
                self.event("end", None if state == "failed" else text, **summary)
                self.tick(durable=True)
        finally:
            self._relay.close(state)
            self._metrics.close()
            self._events.close()

    def _summarise(self, state: str, error: str | None = None) -> dict[str, Any]:
        summary = {"state": state, "iteration": self.iteration, "iterations": self.job.data.iterations, "error": error}
        summary |= self._tally.summary()
        self.folder.write_summary(summary)
        return summary

    def event(self, event: str, text: str | None, **details: Any) -> None:
        details = {key: redact(value) if isinstance(value, str) else value for key, value in details.items()}
        self._events.append({"time": time.time(), "event": event, **details})
        if text:
            self.log.line(text)

    def once(self, event: str, text: str, **details: Any) -> None:
        if text not in self._said:
            self._said.add(text)
            self.event(event, text, **details)

    def tick(self, durable: bool = False) -> None:
        for tracker, cause in self._relay.problems():
            text = f"warning: track.{tracker} is failing, and training goes on without it ({cause})"
            self.event("tracker_failed", text, tracker=tracker, cause=cause)
        self._metrics.publish(durable)
        self._events.publish(durable)

    def vitals(self) -> dict[str, float]:
        """This driver's figures that are in no iteration's record."""
        summary, starts = self._tally.summary(), self._launch.generation if self._launch else 0
        return {key: summary[key] for key in ("goodput", "faults", "repeated_iterations")} | {
            "iterations": self.job.data.iterations,
            "restarts": max(starts - 1, 0),
            "seconds_since_iteration": self._tally.quiet_for(),
        }

    # A generation of ranks.

    def waiting(self, replicas: int, fewest: int, stages: int, resources: dict[str, int]) -> None:
        group = ", ".join(f"{amount} {name}" for name, amount in resources.items())
        text = (
            f"waiting for nodes: the cluster has room for {replicas} replicas and parallel.data needs at least "
            f"{fewest} ({fewest * stages} rank groups, each {group} on one node)"
        )
        self.event("waiting", text, replicas=replicas, minimum=fewest)

    def begin(self, launch: Launch, nodes: dict[str, Any]) -> None:
        """Roll the metrics back to the state that these ranks restore."""
        restored = launch.restore.progress.iteration if launch.restore else 0
        self._tally.roll_back(self.iteration, restored)
        self._metrics.cut(lambda record: record["iteration"] > restored)
        self.iteration, self._launch, self.stragglers = restored, launch, StragglerWatch()
        self._early.clear()
        self._shards.clear()
        self._nodes |= nodes
        self.folder.environment.write_json(
            {"device": launch.device, "precision": launch.precision, "nodes": self._nodes}
        )
        if not launch.snapshots:
            self.once("snapshots_off", "warning: host memory is too short for snapshots; recovery uses checkpoints")

    @property
    def _source(self) -> str:
        restore = self._launch and self._launch.restore
        return "start" if not restore else "checkpoint" if restore.folder else "snapshot"

    def layout(self, groups: Sequence[tuple[str, int, dict[int, int]]]) -> None:
        """Each group's node, its actor's process, and its ranks' processes."""
        launch = self._launch
        assert launch is not None
        layout, recipe, nodes = launch.layout, launch.recipe, {node for node, *_ in groups}
        ranks = [
            {"rank": rank, "pid": pid, "node": node, "host": self._nodes[node]["host"], "group_pid": group_pid}
            for node, group_pid, pids in groups
            for rank, pid in pids.items()
        ]
        text = (
            f"layout: {layout} = {layout.world_size} ranks in {layout.groups} rank groups, "
            f"ZeRO-{recipe.parallel.zero}, {launch.device}, {launch.precision}, nodes: {len(nodes)}\n"
            f"{describe_batch(recipe.batch.global_size, layout.dp, launch.micro_size)}; "
            f"{launch.data.seq_len} tokens each"
        )
        if self.iteration:
            text += f"\ncontinuing from the {self._source} of iteration {self.iteration}"
        details = {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp, "zero": recipe.parallel.zero}
        self.event("layout", text, iteration=self.iteration + 1, ranks=ranks, source=self._source, **details)

    def running(self) -> None:
        if pause := self._tally.resume():
            text = "training again after {stall_s:.1f} s, repeating {repeated_iterations} iterations ({cause})"
            self.event("resumed", text.format(**pause), source=self._source, **pause)

    def planned(self, reason: str) -> None:
        self._tally.interrupt(reason, fault=False)
        self.event("planned_change", f"{reason}: finishing the iteration in hand", cause=reason)

    def fault(self, failure: Failure, cause: str, node: str | None, fatal: bool) -> None:
        self._tally.interrupt(cause)
        details = {
            "kind": failure.kind,
            "cause": cause,
            "rank": failure.rank,
            "node": node,
            "iteration": self.iteration + 1,
        }
        trace = {"traceback": failure.traceback} if failure.traceback else {}
        self.event("fault", None if fatal else f"fault in iteration {self.iteration + 1}: {cause}", **details, **trace)

    def record(self, record: Record) -> None:
        """Records may come twice, or out of order, after the aggregator has restarted."""
        if record["iteration"] > self.iteration:
            self._early[record["iteration"]] = record
        while (following := self._early.pop(self.iteration + 1, None)) is not None:
            self.iteration += 1
            self._metrics.append(following)
            self._tally.add(following)
            self.latest = following
            self.log.line(iteration_line(following, self.job.data.iterations))
            self.log.bar("training", self.iteration, self.job.data.iterations)
            for each in self.stragglers.add(following):
                where = f"node {each['node'][:8]} ({self._nodes[each['node']]['host']})"
                text = (
                    f"warning: rank {each['rank']} on {where} is a straggler, {each['slowdown']}x slower than the rest"
                )
                self.event("straggler", text, **each)
            if self.iteration > self.furthest:
                self.furthest = self.iteration
                self._relay.add(following)
                self._offer(following)
        self._commit_complete()

    # Checkpoints.

    def saved(self, saved: Saved) -> None:
        if saved.progress.iteration > self.last_checkpoint:
            self._shards.setdefault(saved.progress, {})[saved.rank] = saved.shard
            self._commit_complete()

    def _commit_complete(self) -> None:
        for progress, shards in sorted(self._shards.items(), key=lambda item: item[0].iteration):
            if self._launch and len(shards) == self._launch.layout.world_size and progress.iteration <= self.iteration:
                del self._shards[progress]
                if progress.iteration > self.last_checkpoint:
                    self.commit(progress, [shards[rank] for rank in sorted(shards)])

    def commit(self, progress: Progress, shards: Sequence[Shard]) -> None:
        assert self._launch is not None
        self._claim.check(now=True)
        self._metrics.publish(durable=True)
        about, keep = self.job.about(self._launch.precision), self.job.recipe.checkpoint.keep
        self._checkpoint = self.folder.checkpoints.commit(progress, shards, about, keep)
        path = self._checkpoint.state.folder
        self.event("checkpoint", f"checkpoint: {path}", iteration=progress.iteration, path=path)

    def damaged(self, iteration: int, problem: str) -> None:
        """Go back to the checkpoint before. The last one is never set aside: that would start the run afresh."""
        found = [(iteration, problem)]
        older = self.folder.checkpoints.newest_first(lambda *damage: found.append(damage))
        checkpoint = next((each for each in older if each.iteration < iteration), None)
        if checkpoint is None:
            raise RunError(self._nothing_left(iteration, problem))
        self._checkpoint = checkpoint
        for damage in dict(found).items():
            self._set_aside(*damage)

    def _set_aside(self, iteration: int, problem: str) -> None:
        self.folder.checkpoints.set_aside(iteration)
        text = f"warning: the checkpoint of iteration {iteration} is damaged ({problem}) and is passed over"
        self.event("checkpoint_damaged", text, iteration=iteration, cause=problem)

    def _nothing_left(self, iteration: int, problem: str) -> str:
        return (
            f"{self.folder.checkpoints.folder(iteration)} is damaged ({problem}) and no older checkpoint is whole; "
            "restore it from a copy, or change run.dir to start again"
        )
