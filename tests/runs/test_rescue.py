"""The rescue of a lost driver's snapshots, with real ones, and with a kill or a freeze before each of its writes."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from packtrain import InputError, Run
from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.snapshot import Slot
from packtrain.metrics.log import Log
from packtrain.metrics.records import GroupRecords, RankRecord
from packtrain.node.launch import Generation
from packtrain.node.messages import Taken
from packtrain.node.rescuer import HeldState
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock, describe_process
from packtrain.runs.recorder import Recorder
from packtrain.runs.rescue import files, writing
from packtrain.runs.rescue.adopting import adopt_rescue
from packtrain.runs.rescue.files import RescueFolder
from packtrain.runs.rescue.permit import RescuePermit
from packtrain.runs.rescue.writing import Rescue
from packtrain.storage.location import Location
from packtrain_models.boxes import Box
from tests.support.cluster import eventually
from tests.support.kept_ranks import KeptRanks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FORK = multiprocessing.get_context("fork")
STORED = 2  # the iterations in metrics.jsonl when the driver is lost


class Listening(KeptRanks):
    def __init__(self, bare):
        super().__init__(bare)
        self.by_rank, self.slots = {0: {}, 1: {}}, {}

    def _handle(self, rank, message):
        if isinstance(message, RankRecord):
            self.by_rank[rank][message.shared["iteration"]] = pickle.dumps(GroupRecords.of([message]))
        elif isinstance(message, Taken):
            self.slots[message.snapshot.key] = message.snapshot, Slot(message.snapshot.shard.size, message.path)
        super()._handle(rank, message)


class LostRun:
    """A run on two nodes whose driver is gone. Each node holds its own rank's snapshots, and copies of the other's."""

    def __init__(self, bare, recipe):
        with contextlib.closing(Listening(bare)) as ranks:
            ranks.start(recipe)
            ranks.train(5)
            ranks.finish()
        self.ranks, self.last = ranks, max(ranks.records)
        self.records = [ranks.records[each + 1] for each in range(self.last)]
        self.prepared, launch = bare.launch(recipe, Generation(1))
        self.origin = RunFolder(Location.of(recipe.run.dir))
        with RunLock(self.origin.location) as lock, self.recorder(self.origin, lock) as recorder:
            recorder.begin_generation(launch, {"local": bare.node})
            for record in self.records[:STORED]:
                recorder.iterations.add(record)
            RescuePermit(recorder, RescueFolder(self.origin.location, "lost")).renew({}, (0, 0))

    def recorder(self, folder, lock):
        return Recorder(self.prepared, folder, lock, Log(quiet=True), lambda _: None, False)

    def held_by(self, node, stored=STORED):
        slots = {
            key: (open(slot.path, "rb"), pickle.dumps((snapshot, snapshot.rank != node)))  # noqa: SIM115
            for key, (snapshot, slot) in self.ranks.slots.items()
        }
        unstored = {rank: {n: it for n, it in each.items() if n > stored} for rank, each in self.ranks.by_rank.items()}
        return HeldState(slots, {(1, rank): each for rank, each in unstored.items()})

    def rescue(self, path, limits, number=signal.SIGKILL, stored=STORED, **ticket):
        """Start a rescuer for each limit, in a copy of the run. Each gets the signal before that write."""
        folder = RunFolder(Location.of(shutil.copytree(self.origin.location.path, path)))
        rescue, has_a_ticket = RescueFolder(folder.location, "lost"), FORK.Event()

        def work(node, limit):
            has_a_ticket.wait()
            interrupt_at_write(limit, number)
            Rescue(rescue, f"node{node}", self.prepared.data.plan, 60)(self.held_by(node, stored))

        nodes = [FORK.Process(target=work, args=each) for each in enumerate(limits)]
        for node in nodes:
            node.start()
        rescuers = {f"node{index}": describe_process(node.pid) for index, node in enumerate(nodes)}
        rescue.write_ticket(rescue.read_ticket() | {"rescuers": rescuers} | ticket)
        has_a_ticket.set()
        return folder, nodes

    def adopt(self, folder):
        with RunLock(folder.location) as lock:
            adopt_rescue(folder, lock, Log(quiet=True), self.prepared.data.codec)

    def assert_continues_from(self, folder, iteration):
        """The next driver finds that iteration's true state, and each record up to it once."""
        with RunLock(folder.location) as lock:
            recorder = self.recorder(folder, lock)
            recorder.writer.close()
        assert recorder.checkpoints.iteration == iteration
        assert list(folder.records()) == self.records[: max(iteration, STORED)]
        if checkpoint := recorder.checkpoints.newest:
            assert checkpoint.about == self.prepared.about("fp32", iteration) | checkpoint.about
            assert checkpoint.about["history"] == self.prepared.about("fp32", iteration)["history"]
            assert checkpoint.state_digest == self.records[iteration - 1]["digest"]
            reader = StateReader(checkpoint.state)  # it checks each slice that it reads
            for name, spec in checkpoint.parameters.items():
                reader.read(name, Box.whole(spec.shape))


def interrupt_at_write(limit, number=signal.SIGKILL):
    writes = itertools.count()
    Location.check_writable = lambda _: next(writes) == limit and os.kill(os.getpid(), number)


def ended(processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.fixture(scope="module")
def lost(bare, make_recipe):
    settings = {"train__exact": True, "train__digest_every": 1, "train__iterations": 10_000}
    return LostRun(bare, make_recipe(parallel__data=2, checkpoint={"every": 0, "snapshot_budget": 1}, **settings))


def test_two_nodes_write_each_part_once_and_the_next_driver_commits_them(lost, tmp_path):
    folder, nodes = lost.rescue(tmp_path / "run", [None, None])
    lost.adopt(folder)
    lost.assert_continues_from(folder, lost.last)
    assert ended(nodes) == [0, 0]
    names = ["manifest.json", "rank-00000-rescue-node0.safetensors", "rank-00001-rescue-node1.safetensors"]
    assert (folder.checkpoints.folder(lost.last).names(), (folder.location / "rescue").is_dir()) == (names, False)
    assert [each["iteration"] for each in Run(tmp_path / "run").events() if each["event"] == "rescued"] == [lost.last]


def test_a_node_that_is_killed_at_any_step_is_covered_by_the_other(lost, tmp_path):
    for limit in itertools.count():
        folder, nodes = lost.rescue(tmp_path / str(limit), [limit, None])
        lost.adopt(folder)
        lost.assert_continues_from(folder, lost.last)
        if ended(nodes) == [0, 0]:
            break
    assert limit >= 4


def test_nodes_that_are_all_killed_at_any_step_leave_the_run_as_it_was_or_rescued(lost, tmp_path):
    outcomes = set()
    for limit in range(5):
        folder, nodes = lost.rescue(tmp_path / str(limit), [limit])
        ended(nodes)
        lost.adopt(folder)
        outcomes.add(iteration := max(folder.checkpoints.iterations(), default=0))
        lost.assert_continues_from(folder, iteration)
        assert len(folder.checkpoints.root.names()) == bool(iteration)
    assert 0 in outcomes


def test_a_driver_that_is_killed_at_any_step_of_the_commit_leaves_it_to_the_next(lost, tmp_path):
    rescued, nodes = lost.rescue(tmp_path / "rescued", [None, None])
    ended(nodes)
    for limit in itertools.count():
        folder = RunFolder(Location.of(shutil.copytree(rescued.location.path, tmp_path / str(limit))))
        driver = FORK.Process(target=lambda: (interrupt_at_write(limit), lost.adopt(folder)))  # noqa: B023
        driver.start()
        (status,) = ended([driver])
        lost.adopt(folder)
        lost.assert_continues_from(folder, lost.last)
        if status == 0:
            break
    assert limit > 8


def test_a_node_that_wakes_at_any_step_does_not_touch_a_run_that_has_gone_on(lost, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(writing, "_BEAT_SECONDS", 0.1)
    for limit in range(4):
        folder, (late, other) = lost.rescue(tmp_path / str(limit), [limit, None], signal.SIGSTOP)
        eventually(lambda: psutil.Process(late.pid).status() == psutil.STATUS_STOPPED, "freeze")  # noqa: B023
        ended([other])
        lost.adopt(folder)
        before = {path: path.read_bytes() for path in Path(folder.location.path).rglob("*") if path.is_file()}
        os.kill(late.pid, signal.SIGCONT)
        assert ended([late]) == [0]
        assert {path: path.read_bytes() for path in before} == before
        lost.adopt(folder)
        lost.assert_continues_from(folder, lost.last)


def test_a_snapshot_is_passed_over_if_the_records_would_have_a_gap_or_it_may_be_wrong(lost, tmp_path):
    for name, options in {"gap": {"stored": STORED + 1}, "wrong": {"distrusted": (1, 1)}}.items():
        folder, nodes = lost.rescue(tmp_path / name, [None, None], **options)
        lost.adopt(folder)
        lost.assert_continues_from(folder, 0)
        assert (ended(nodes), folder.checkpoints.root.names()) == ([0, 0], [])


def test_a_rescued_checkpoint_that_has_lost_its_manifest_is_never_removed(lost, tmp_path):
    folder, nodes = lost.rescue(tmp_path / "run", [None, None])
    lost.adopt(folder)
    ended(nodes)
    (folder.checkpoints.folder(lost.last) / "manifest.json").remove()
    (folder.location / "rescue/stale/report-node0.json").write(b"")
    lost.adopt(folder)
    with pytest.raises(InputError, match="as after a partial copy"):
        lost.assert_continues_from(folder, 0)
    assert len(folder.checkpoints.folder(lost.last).names()) == 2
