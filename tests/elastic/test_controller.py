"""The controller's answers to chosen orders of events, races included. No process runs, and no real time passes."""

import pytest

from packtrain import InputError
from packtrain.elastic import actions, events
from packtrain.elastic.groups import NO_ROOM, RankStatus
from packtrain.elastic.placement import Agent
from packtrain.elastic.state import Lifecycle
from packtrain.node.messages import Failure, FailureKind, Finish, Heartbeat
from tests.support.script import Script, no_room


def test_a_drain_while_the_groups_start_gets_a_new_placement_and_is_no_fault():
    script = Script().report("idle", without="b").change("b", draining=True)
    assert ([each.node for each in script.did(actions.StartGroup)], script.ended_on()) == (["a", "b"], ["b"])
    script.report("idle", lost={"b": Failure(FailureKind.GROUP, None, "a node began to drain")}).list()
    assert [len(action.groups) for action in script.did(actions.StartRanks)] == [1]
    assert not script.did(actions.RecordFault)


def test_a_run_that_other_runs_keep_beating_to_a_node_moves_on_and_then_waits_without_a_fault():
    script = Script(names := "abcdefgh", replicas=(1, 1), first_node="c")
    for name in "cdefghab":
        assert script.state.placed_nodes == (name,)
        script.change(name, free_room=0).report("idle", without=names, lost=no_room(name))
    assert (script.state.lifecycle, script.did(actions.RecordFault)) == (Lifecycle.WAITING_FOR_NODES, [])
    assert len(script.change("e", free_room=1).wait(10).report("idle").list().did(actions.StartRanks)) == 1


def test_two_runs_that_each_got_half_of_the_devices_give_them_back_and_try_again_at_different_times():
    def tries_again_after(token, taken):
        script = Script(replicas=(2, 2), first_node=token).change(taken, free_room=0)
        assert (script.ended_on(), script.did(actions.RecordFault)) == (["a", "b"], [])
        script.change(taken, free_room=1)
        while not script.state.group_nodes:
            script.wait(0.1)
        return script.state.now

    gaps = [abs(tries_again_after(f"{draw}0", "a") - tries_again_after(f"{draw}1", "b")) for draw in range(10)]
    assert sum(gap > 1 for gap in gaps) > 5
    assert max(gaps) < 11


def test_groups_that_do_not_start_although_there_is_room_are_a_fault():
    script = Script().report("idle", without="ab", lost=no_room("ab"))
    assert [each.failure.cause for each in script.did(actions.RecordFault)] == [NO_ROOM]


def test_a_group_that_never_answers_is_replaced_but_a_node_may_take_long_to_get_ready():
    script = Script().change("b", agent=Agent.ANSWERING).report("idle", without="b").wait(3600)
    assert not script.change("b", agent=Agent.READY).wait(299).did(actions.RecordFault)
    assert [(each.node, each.fatal) for each in script.wait(2).did(actions.RecordFault)] == [("b", False)]
    assert [each.number for each in script.wait(0.1).report("idle").list().did(actions.StartRanks)[0].groups] == [1, 3]


def test_a_node_that_stops_answering_while_the_snapshots_are_listed_gets_no_ranks():
    script = Script().report("idle").change("b", agent=Agent.NONE, lost_an_agent=True).list(without="b").wait(0.1)
    assert (script.did(actions.StartRanks), script.state.placed_nodes) == ([], ("a",))


def test_a_crash_restarts_the_ranks_in_the_same_groups_from_the_snapshot():
    script = Script().train().fail(FailureKind.COLLECTIVE, 0).fail(FailureKind.CRASH).report("idle").list(7).list(7)
    ((fault,), (start,)) = script.did(actions.RecordFault), script.did(actions.StartRanks)
    assert (fault.failure.kind, fault.node, fault.fatal) == ("crash", "b", False)
    assert (start.generation, start.snapshot.iteration, script.ended_on()) == (2, 7, [])
    assert (start.keep_processes, script.did(actions.StartGroup)) == (True, [])


@pytest.mark.parametrize("held", [8, 4])
def test_a_snapshot_beyond_the_records_or_before_the_last_checkpoint_is_not_restored(held):
    script = Script().train().fail(FailureKind.CRASH).report("idle").list(held).list(held)
    assert script.did(actions.StartRanks)[0].snapshot is None


def test_a_late_failure_of_an_earlier_generation_is_ignored():
    script = Script().train().fail(FailureKind.CRASH).report("idle").list(7).list(7).report("running")
    script.tell(events.RankFailed(1, Failure(FailureKind.COLLECTIVE, 0, "late"))).wait(1)
    assert script.state.lifecycle == Lifecycle.TRAINING


def test_a_group_that_has_not_yet_heard_of_the_generation_does_not_count_as_stopped():
    script = Script().report("idle").list().fail(FailureKind.CRASH).wait(1)
    assert script.state.lifecycle == Lifecycle.STOPPING_RANKS


def test_a_lost_node_is_named_and_the_run_goes_on_without_it():
    script = Script().train().fail(FailureKind.COLLECTIVE, 0).report("idle", without="b").wait(5)
    script.change("b", agent=Agent.NONE, lost_an_agent=True).list(7, without="b")
    assert str(script.did(actions.RecordFault)[0].failure) == "node b was lost"
    assert (script.state.placed_nodes, script.ended_on()) == (("a",), ["b"])


@pytest.mark.parametrize("cause", [FailureKind.MEMORY, FailureKind.ERROR])
def test_ranks_that_are_slow_to_end_or_never_do_leave_the_first_cause_standing(cause):
    script = Script().train().fail(cause)
    for _ in range(20):
        script.report("stopping").wait(1)
    assert script.state.lifecycle == Lifecycle.STOPPING_RANKS
    script.report("idle", without="b").list(7).list(7)
    assert [(each.failure.kind, each.fatal) for each in script.did(actions.RecordFault)] == [(cause, True)]
    assert (script.did(actions.SaveSnapshot)[0].snapshot.iteration, script.did(actions.End)) == (7, [])
    script.tell(events.ProgressSeen(7, 7, 7))
    assert "rank 1: it broke" in str(script.tell(events.SnapshotSaved()).did(actions.End)[0].error)


def test_a_devices_error_names_its_node():
    script = Script().train().fail(FailureKind.DEVICE).report("idle").list(7)
    assert "the GPU or the driver of node b failed" in script.did(actions.RecordFault)[0].failure.cause


def test_a_stuck_rank_is_restarted_but_not_while_the_aggregator_is_away():
    script, ranks = Script().train(), {0: RankStatus(1, Heartbeat("training", 3, False, "f"))}
    script.report("running", ranks=ranks)
    script.tell(events.GroupsSeen(script.state.groups, {}, fresh=False)).wait(60)
    assert script.state.lifecycle == Lifecycle.TRAINING
    assert script.report("running", ranks=ranks).state.failures[0].kind == "hang"


@pytest.mark.parametrize(
    ("agent", "silent_s", "is_lost"), [("SILENT", 11, True), ("SILENT", 9, False), ("READY", 11, False)]
)
def test_a_node_whose_agent_and_group_both_fall_silent_is_lost_however_long_an_iteration_takes(
    agent, silent_s, is_lost
):
    script = Script().train().tell(events.IterationTimed(60)).change("b", agent=Agent[agent])
    assert bool(script.report("running", silent_s=silent_s).did(actions.StopRanks)) == is_lost


def test_a_group_that_fell_silent_before_it_heard_of_its_generation_is_noticed():
    script = Script().report("idle").list()
    script.report("idle", generation=0, silent_s=31)
    assert [each.cause for each in script.state.failures] == ["rank group 1 has not answered for 31 s"]


def test_a_new_node_joins_once_it_has_been_ready_for_a_moment():
    script = Script().train().change("c", agent=Agent.NONE, preparing=False)
    assert script.did(actions.StartAgent) == [actions.StartAgent("c", prepare=True)]
    assert not script.change("c", agent=Agent.READY, preparing=True).report("running").did(actions.FinishIteration)
    assert script.wait(1.1).did(actions.FinishIteration) == [
        actions.FinishIteration(Finish(False), "more nodes are ready")
    ]
    assert script.report("finished").report("idle").state.placed_nodes == ("a", "b", "c")


def test_a_resize_shrinks_the_run_and_its_request_to_the_autoscaler():
    script = Script().train().tell(events.ResizeRequested(1)).wait(0.1)
    assert script.did(actions.RequestGroups) == [actions.RequestGroups(1)]
    assert script.did(actions.FinishIteration)[0].reason == "a resize to 1 replicas was requested"
    assert script.report("finished").report("idle").state.placed_nodes == ("a",)


def test_a_drain_needs_a_checkpoint_only_if_no_other_node_can_take_the_snapshot():
    script = Script("a").train().change("a", draining=True)
    assert [each.finish for each in script.did(actions.FinishIteration)] == [Finish(checkpoint=False)]
    script.change("head", agent=Agent.SILENT)
    assert [each.finish.checkpoint for each in script.did(actions.FinishIteration)] == [False, True]


def test_below_the_fewest_replicas_the_snapshot_is_saved_and_the_run_waits():
    script = Script(stages=2).train().change("b", draining=True).report("finished").report("idle").list(7)
    assert script.did(actions.RecordWaiting) == [actions.RecordWaiting(replicas=0, fewest=1)]
    assert set(script.did(actions.SaveSnapshot)[0].holders.values()) == {"a", "head"}
    script.tell(events.ProgressSeen(7, 7, 7), events.SnapshotSaved()).wait(30)
    assert (script.state.lifecycle, len(script.did(actions.RecordWaiting))) == (Lifecycle.WAITING_FOR_NODES, 1)
    assert script.change("c").state.placed_nodes == ("a", "c")


def test_a_stop_that_a_crash_interrupts_still_ends_with_a_checkpoint():
    script = Script().train().tell(events.StopRequested("SIGTERM was received")).wait(0.1).fail(FailureKind.CRASH)
    script.report("idle").list(7).list(7).tell(events.ProgressSeen(7, 7, 7), events.SnapshotSaved())
    assert [type(action) for action in script.done[-2:]] == [actions.SaveSnapshot, actions.End]
    assert script.done[-1].error is None


def test_a_damaged_checkpoint_is_set_aside_and_is_no_fault():
    script = Script().tell(events.ProgressSeen(5, 5, 5)).report("idle").list().fail(FailureKind.DAMAGED)
    script.report("idle").list()
    assert (script.done[-1], script.did(actions.RecordFault)) == (actions.SetCheckpointAside(5, "it broke"), [])


def test_a_refused_node_is_a_warning_unless_the_run_cannot_start_without_it():
    refusal = InputError("node c cannot see run.dir")
    assert Script(replicas=(3, 3)).change("c", refusal=refusal).did(actions.End) == [actions.End(refusal)]
    assert not Script().change("c", refusal=refusal).did(actions.End)
    script = Script().train().change("c", refusal=refusal).wait(5)
    assert script.done == [actions.RecordRefusal("c", "node c cannot see run.dir")]


def test_snapshots_are_taken_only_where_they_fit():
    starts = [Script(state_bytes=size).report("idle").list().did(actions.StartRanks)[0] for size in (1 << 29, 1 << 30)]
    assert [start.take_snapshots for start in starts] == [True, False]


@pytest.mark.parametrize(("state_bytes", "spare", "partners"), [(1 << 27, True, 2), (240 << 20, False, 2)])
def test_a_spare_buffer_is_taken_only_where_it_costs_no_copy(state_bytes, spare, partners):
    (start,) = Script(state_bytes=state_bytes).report("idle").list().did(actions.StartRanks)
    assert (start.spare_buffer, [len(each) for each in start.partners.values()]) == (spare, [partners] * 2)
