import contextlib

import pytest

from packtrain.trainer.saving.snapshot_budget import SnapshotBudget
from tests.support.kept_ranks import KeptRanks


def after_a_transfer(seconds, wait):
    """Iterations wait 2 s for other ranks, and `wait` while a second copy travels."""
    budget = SnapshotBudget(0.02, now=0)
    budget.saw_iteration(2, transferring=False)
    budget.saw_iteration(wait, transferring=True)
    budget.transferred(seconds)
    budget.saw_iteration(2, transferring=False)
    return budget


def test_a_second_copy_pays_for_holding_up_the_gradients():
    budget = after_a_transfer(seconds=9, wait=6)
    assert [budget.allows(now) for now in (199, 201)] == [False, True]


def test_it_pays_for_no_more_than_its_own_length_and_nothing_on_a_network_of_its_own():
    assert [after_a_transfer(seconds=3, wait=60).allows(now) for now in (149, 151)] == [False, True]
    assert after_a_transfer(seconds=9, wait=2).allows(0)
    assert after_a_transfer(seconds=0.1, wait=6).allows(0)


def test_a_long_quiet_time_saves_up_only_a_little():
    budget = SnapshotBudget(0.02, now=0)
    assert budget.allows(1e6)
    budget.charge(6)
    assert not budget.allows(1e6)


@pytest.mark.parametrize(("spare_buffer", "buffers_meanwhile"), [(False, 1), (True, 2)])
def test_a_spare_buffer_lets_snapshots_go_on_while_a_checkpoint_is_written(
    bare, make_recipe, tmp_path, spare_buffer, buffers_meanwhile
):
    settings = {"checkpoint": {"snapshot_budget": 1}, "run__dir": tmp_path}
    with contextlib.closing(KeptRanks(bare)) as ranks:
        entry = "tests.support.entries:writes_its_first_checkpoint_until_iteration_7"
        ranks.start(make_recipe(train__iterations=9, **settings), entry, spare_buffer=spare_buffer)
        ranks.follow(lambda: ranks.stretch.done or ranks.stretch.failures)
    assert not ranks.stretch.failures
    written, *meanwhile = [each.slot for each in ranks.snapshots if each.progress.iteration < 7]
    assert (written in meanwhile, len(set(meanwhile)), len(meanwhile) > 1) == (False, buffers_meanwhile, spare_buffer)
