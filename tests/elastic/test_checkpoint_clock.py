"""When the controller asks for a checkpoint by the clock."""

import pytest

from packtrain.elastic import actions, events
from packtrain.elastic.checkpoint_clock import LONGEST_INTERVAL, SHORTEST_INTERVAL, CheckpointClock
from packtrain.elastic.controller import step
from packtrain.node.messages import FailureKind
from tests.support.script import Script


def train(interval, seconds, iteration_seconds, write_seconds, every=0, delay=0.0):
    """Return the most seconds of work that were ever at risk, and when each checkpoint was committed.

    The ranks write the first iteration that ends after the order, one checkpoint at a time.
    """
    state = Script(checkpoint_interval=interval, hang_timeout=1e9, iterations=10**9).train(5, 5).state
    ended_at = {5: state.now}
    iteration = checkpoint = 5
    asked_after = at_risk = 0
    writing = None
    commits = []
    for tick in range(1, 2 * seconds):
        now = ended_at[5] + tick / 2
        observed = []
        if (took := now - ended_at[iteration]) >= iteration_seconds + delay * bool(writing):
            iteration += 1
            ended_at[iteration] = now
            observed.append(events.IterationTimed(took))
            if not writing and (asked_after >= checkpoint or (every and iteration % every == 0)):
                writing = iteration
        at_risk = max(at_risk, now - ended_at[checkpoint])
        if writing and now >= ended_at[writing] + write_seconds:
            checkpoint, writing = writing, None
            commits.append(now)
        for event in (*observed, events.ProgressSeen(iteration, iteration, checkpoint), events.TimePassed(now)):
            state, to_do = step(state, event)
            asked_after = max([asked_after, *(it.after for it in to_do if isinstance(it, actions.RequestCheckpoint))])
    return at_risk, commits


def last_gap(commits):
    return commits[-1] - commits[-2]


@pytest.mark.parametrize(("iteration", "write", "every"), [(1, 1, 0), (7, 13, 0), (1, 23, 0), (3, 17, 11), (1, 5, 47)])
def test_a_stated_interval_bounds_the_work_at_risk_from_the_first_checkpoint_on(iteration, write, every):
    at_risk, commits = train(60, 400, iteration, write, every)
    assert at_risk <= 60
    assert every or last_gap(commits) > 60 - 2 * (iteration + write) - 2


def test_checkpoints_that_come_often_enough_by_iterations_are_not_added_to_and_zero_turns_the_clock_off():
    assert train(60, 300, 1, 2, every=20) == train(0, 300, 1, 2, every=20)
    assert train(0, 300, 1, 2)[1] == []


def test_auto_takes_cheap_checkpoints_every_minute_and_costly_ones_seldom():
    assert SHORTEST_INTERVAL <= last_gap(train("auto", 200, 1, 1)[1]) <= 3 * SHORTEST_INTERVAL
    # Five iterations take 1 s longer, and the root of 2 x 5 s x 3.2 hours is 340 s.
    assert 300 < last_gap(train("auto", 800, 1, 10, delay=1)[1]) < 420


def test_auto_shortens_with_each_setback_and_stays_within_its_limits():
    intervals = [CheckpointClock(writes=(5,), delay_seconds=500, setbacks=n).best_interval(0) for n in (0, 9, 39, 9999)]
    assert intervals == [LONGEST_INTERVAL, pytest.approx(1039, abs=1), pytest.approx(520, abs=1), SHORTEST_INTERVAL]


def test_lost_nodes_shorten_the_interval_and_less_so_the_more_copies_there_are():
    def interval(lost_a_node, partners):
        clock = CheckpointClock(writes=(5,), delay_seconds=20)
        for _ in range(50):
            clock = clock.after_fault(lost_a_node, partners)
        return clock.best_interval(0)

    assert interval(False, 1) > 1.4 * interval(True, 2) > 2 * interval(True, 1)


def test_one_outage_of_the_storage_does_not_stretch_the_interval():
    assert CheckpointClock(writes=(2, 1700)).best_interval(0) == SHORTEST_INTERVAL


def test_going_back_to_a_checkpoint_counts_as_a_setback_and_a_snapshot_does_not():
    assert Script().train().crash().state.clock.setbacks == 0
    assert Script().train().fail(FailureKind.CRASH).report("idle").list().list().state.clock.setbacks == 1


def test_new_ranks_are_asked_again_for_the_checkpoint_that_a_fault_cut_short():
    script = Script(checkpoint_interval=4).train().wait(3)
    assert script.did(actions.RequestCheckpoint) == [actions.RequestCheckpoint(7)]
    assert len(script.wait(3).crash().did(actions.RequestCheckpoint)) == 1
    assert len(script.report("running").did(actions.RequestCheckpoint)) == 2


def test_nothing_is_asked_for_while_the_storage_is_away_or_nothing_is_new():
    assert not Script(checkpoint_interval=4).train(5, 5).wait(9).did(actions.RequestCheckpoint)
    script = Script(checkpoint_interval=4).train().tell(events.StorageSeen(3, 0)).wait(5)
    assert not script.did(actions.RequestCheckpoint)
    assert script.tell(events.StorageSeen(0, 0)).wait(0.1).did(actions.RequestCheckpoint)
