"""A rank's process serves one generation after another."""

import contextlib
import os
import signal

import psutil
import pytest

from packtrain.node.messages import FailureKind
from packtrain.node.rank_process import DeviceSeat
from tests.support.kept_ranks import KeptRanks

ENTRIES = "tests.support.entries"


@pytest.fixture
def ranks(bare):
    with contextlib.closing(KeptRanks(bare)) as kept:
        yield kept


@pytest.fixture(scope="module")
def recipe(make_recipe):
    def make(**overrides):
        made = make_recipe(train__iterations=2000, checkpoint__snapshot_budget=1, checkpoint__every=0, **overrides)
        os.makedirs(made.run.dir)
        return made

    return make


def assert_undisturbed(ranks, recipe):
    """Compare all that the ranks have trained with one rank's run that nothing has interrupted."""
    with contextlib.closing(KeptRanks(ranks.bare)) as alone:
        alone.start(recipe)
        alone.train(max(ranks.records))
    iterations = range(1, max(ranks.records) + 1)
    for key in ("loss", "grad_norm"):
        ours, theirs = ([each.records[n][key] for n in iterations] for each in (ranks, alone))
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_warm_processes_train_through_changes_of_layout_and_zero_stage(ranks, recipe):
    ranks.processes.warm_up(ranks.bare.server.address, [DeviceSeat("cpu")] * 2)
    assert not ranks.processes.is_warm
    ranks.follow(lambda: ranks.processes.is_warm)
    pids = []
    for parallel in ({"data": 2, "zero": 3}, {"pipeline": 2}, {"data": 1}, {"tensor": 2}):
        pids.append(ranks.start(recipe(parallel=parallel)).pids)
        ranks.train(2)
        if len(pids) % 2:
            ranks.train(3)  # and the release comes in the middle of an iteration
        else:
            ranks.finish()
        ranks.release()
        assert len(pids) == 1 or ranks.restored
    assert pids == [pids[0], pids[0], {0: pids[0][0]}, pids[0]]
    assert_undisturbed(ranks, recipe())


@pytest.mark.parametrize(
    ("fault", "entry", "zero"),
    [
        (signal.SIGSTOP, f"{ENTRIES}:overlapping_as_on_cuda", 2),  # the survivor waits in gloo
        pytest.param(signal.SIGSTOP, f"{ENTRIES}:train", 3, marks=pytest.mark.slow),  # and here in shared memory
        pytest.param(signal.SIGKILL, f"{ENTRIES}:overlapping_as_on_cuda", 3, marks=pytest.mark.slow),
        (signal.SIGKILL, f"{ENTRIES}:train", 1),
    ],
)
@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_only_a_killed_or_stopped_rank_is_replaced(ranks, recipe, fault, entry, zero, victim):
    two = recipe(parallel={"data": 2, "zero": zero})
    first = ranks.start(two, entry)
    ranks.train(4)
    os.kill(first.pids[victim], fault)
    if fault == signal.SIGKILL:
        ranks.follow(lambda: len(first.failures) == 2)
        assert {failure.kind for failure in first.failures} == {FailureKind.CRASH, FailureKind.COLLECTIVE}
    else:
        survivor = psutil.Process(first.pids[1 - victim])
        ranks.follow(lambda: survivor.cpu_percent(0.2) < 1 and survivor.status() == psutil.STATUS_SLEEPING)
    ranks.release()
    assert not psutil.pid_exists(first.pids[victim])
    second = ranks.start(two, entry)
    assert ranks.restored and second.pids[1 - victim] == first.pids[1 - victim]
    ranks.train(3)
    ranks.release(keep=False)
    assert not any(map(psutil.pid_exists, second.pids.values()))
    assert_undisturbed(ranks, recipe())
