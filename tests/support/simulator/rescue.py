"""The rescue after a driver is lost: the nodes' rescuers, their files, and the next driver that adopts what they wrote.

The real `RescuerWatch` and `newest_whole` make the decisions. The steps around them follow `runs/rescue/writing.py` and
`adopting.py`, which sleep and touch files. A part stands for all ranks of a rank group here.
"""

from dataclasses import dataclass, field

from packtrain.node.rescuer import SILENCE_SECONDS
from packtrain.runs.rescue import files
from packtrain.runs.rescue.files import SnapshotPart
from tests.support.simulator.world import newest_held

_GATHERING_SECONDS = 3.0


@dataclass
class Rescuer:
    begins_at: float
    own_parts: dict = field(default_factory=dict)  # by part, what the node holds of it
    copies: dict = field(default_factory=dict)
    beats: int = 0
    has_ended: bool = False
    is_killed: bool = False


class Rescue:
    """Stands for the run's `rescue/` folder too, as `RescuerWatch` reads it."""

    def __init__(self, world, stored, counts, lost_the_head):
        self.world = world
        self.stored = stored
        self.counts = counts
        self.ticket = stored.ticket
        self.reports = {}
        self.receipts = {}
        self.rescuers = {}
        self.saw_an_outage = False
        last = stored.counted if self.ticket["counts_steps"] else world.settings.iterations
        for name, machine in world.machines.items():
            if world.is_alive(name) and machine.agent_since is not None:
                rescuer = Rescuer(world.now + world.draw.uniform(0, 2) + SILENCE_SECONDS * lost_the_head)
                self.rescuers[name] = rescuer
                for (generation, group, _), held in machine.snapshots.items():
                    hosts = world.hosts_of[generation]
                    part = SnapshotPart(held.progress.iteration, generation, len(hosts), group)
                    if part.iteration <= last:
                        (rescuer.own_parts if hosts[group] == name else rescuer.copies)[part] = held
        self._last_tick_at = world.now
        self._seconds_with_storage = 0.0  # a rescuer's clock stands still in an outage
        self._watch = files.RescuerWatch(self, self.ticket, clock=lambda: self._seconds_with_storage)
        self._rows = world.rows_of
        self.start_a_driver()

    def look(self):
        return dict(self.reports), dict(self.receipts)

    def start_a_driver(self):
        """Any driver that was adopting the rescue is killed where it stands."""
        self._adoption = self._adopt(self.world.now + self.world.draw.choice((0, 0, 3, 20)))

    def tick(self):
        """Return True once a new driver has adopted the rescue, or has given it up."""
        seconds, self._last_tick_at = self.world.now - self._last_tick_at, self.world.now
        if self.world.storage_is_away:
            self.saw_an_outage = True
            return False
        self._seconds_with_storage += seconds
        self._write()
        return next(self._adoption, True)

    def working(self):
        living = ((name, each) for name, each in self.rescuers.items() if self.world.is_alive(name))
        return {name: each for name, each in living if not (each.is_killed or each.has_ended)}

    def _write(self):
        world = self.world
        watch = self._watch
        working = {name: each for name, each in self.working().items() if world.now >= each.begins_at}
        for name, rescuer in working.items():
            self._report(name, rescuer)
        watch.look()
        best = watch.best()
        is_needed = bool(best) and best[0].iteration > self.stored.checkpoint.iteration
        missing = [part for part in best if is_needed and part not in watch.written]
        writers = {
            part: name
            for kind in ("copies", "own_parts")
            for name, report in sorted(watch.working.items(), reverse=True)
            for part in report[kind]
        }
        for part in missing:
            rescuer = working.get(writers.get(part))
            has_gathered = rescuer and (not watch.awaited or world.now > rescuer.begins_at + _GATHERING_SECONDS)
            if has_gathered and world.draw.random() < 0.6:
                self.receipts[part] = rescuer.own_parts.get(part) or rescuer.copies[part]
        for name, rescuer in () if missing or watch.awaited else working.items():
            rescuer.has_ended = True
            self._report(name, rescuer)

    def _report(self, name, rescuer):
        rescuer.beats += 1
        self.reports[name] = files.Report(
            own_parts=rescuer.own_parts, copies=rescuer.copies, beats=rescuer.beats, has_ended=rescuer.has_ended
        )

    def _adopt(self, starts_at):
        """Yield wherever the new driver can be killed."""
        stored = self.stored
        while self.world.now < starts_at:
            yield False
        watch = files.RescuerWatch(self, self.ticket, clock=lambda: self.world.now)
        watch.look()
        while watch.working or (watch.awaited and not watch.has_seen_a_report):
            yield False
            watch.look()
        parts = files.newest_whole(watch.written)
        receipts = [watch.written[part] for part in parts]
        has_a_gap = False
        if parts and parts[0].iteration > stored.checkpoint.iteration:
            progress = receipts[0].progress
            assert {each.progress for each in receipts} == {progress}, "the rescue mixes different states"
            assert len(parts) == parts[0].world_size, "the rescued checkpoint lacks a part"
            first = max(each.first_record for each in receipts)
            if not (has_a_gap := len(stored.records) < first - 1):
                rows = self._rows[parts[0].generation]
                self.counts["records rescued"] += max(progress.iteration - len(stored.records), 0)
                stored.records[first - 1 :] = [rows[each] for each in range(first, progress.iteration + 1)]
                yield False
                stored.commit(progress)
                self.counts["rescued"] += 1
                yield False
        self.counts["rescues that would leave a gap"] += has_a_gap
        if not (has_a_gap or self.saw_an_outage):
            assert stored.checkpoint.iteration >= self._best_of_the_survivors(), "the rescue gave up a whole snapshot"
        stored.ticket = None

    def _best_of_the_survivors(self):
        named = ((name, each) for name, each in self.rescuers.items() if name in self.ticket["rescuers"])
        survivors = (each for name, each in named if self.world.is_alive(name) and not each.is_killed)
        parts = (part for each in survivors for part in (*each.own_parts, *each.copies))
        return newest_held({(part.generation, part.iteration, part.rank, part.world_size) for part in parts})
