"""The controller's answers to bad nodes, slow nodes, small nodes and storage that is away."""

import pytest

from packtrain.elastic import actions, events
from packtrain.elastic.controller import MAX_BACKLOG_BYTES
from packtrain.elastic.placement import Agent
from packtrain.elastic.state import Lifecycle
from packtrain.errors import HeadDraining
from packtrain.node.messages import Failure, FailureKind, Finish
from tests.support.script import Script

GIB = 1 << 30


def waits(script):
    return [(action.node, round(action.seconds)) for action in script.did(actions.RecordSetAside)]


@pytest.mark.parametrize("kind", [FailureKind.CRASH, FailureKind.DEVICE, FailureKind.HANG])
def test_a_node_is_set_aside_at_its_third_fault_and_returns_after_a_wait_that_grows(kind):
    script = Script().train().crash(kind).crash(kind)
    assert script.state.placed_nodes == ("a", "b")
    assert (script.crash(kind).state.placed_nodes, waits(script)) == (("a",), [("b", 60)])
    assert script.report("running").did(actions.RequestGroups) == [actions.RequestGroups(4)]
    assert not script.wait(55).wait(2).did(actions.FinishIteration)
    script.wait(5).report("running").wait(2).report("finished").report("idle").report("idle").list(7)
    assert script.state.placed_nodes == ("a", "b")
    assert waits(script.crash(kind)) == [("b", 60), ("b", 240)]


def test_faults_that_lie_far_apart_are_forgiven():
    script = Script().train()
    for _ in range(4):
        script.crash().report("running").wait(3600)
    assert (waits(script), script.state.lifecycle) == ([], Lifecycle.TRAINING)


@pytest.mark.parametrize(
    ("nodes", "replicas", "faults"), [("a", (1, 1), 6), ("ab", (2, 2), 6), ("abcdefgh", (1, 8), 15)]
)
def test_a_crash_that_follows_the_run_to_every_node_ends_it(nodes, replicas, faults):
    script = Script(nodes, replicas).train()
    while not script.state.error:
        script.crash(node=script.state.placed_nodes[0])
    assert len(script.did(actions.RecordFault)) == faults
    assert "faults in a row" in str(script.state.error)


def test_a_run_of_fixed_size_waits_for_a_replacement_where_the_cluster_can_add_one():
    script = Script(replicas=(2, 2), autoscaled=True).train().crash().crash().crash()
    assert (waits(script), script.did(actions.RecordWaiting)) == ([("b", 60)], [actions.RecordWaiting(1, 2)])
    script.tell(events.ProgressSeen(7, 7, 7), events.SnapshotSaved())
    assert script.change("c").state.placed_nodes == ("a", "c")


@pytest.mark.parametrize("kind", [FailureKind.ERROR, FailureKind.MEMORY])
def test_an_error_at_the_start_is_tried_once_on_other_nodes(kind):
    script = Script("abc").report("idle").list().crash(kind)
    assert (script.state.placed_nodes, script.state.error) == (("a", "c"), None)
    assert "it broke" in str(script.crash(kind, node="c").state.error)


def test_a_rank_that_runs_out_of_memory_under_expert_parallelism_is_not_taken_for_a_bad_node():
    script = Script("abcd", (2, 2), step=2).report("idle").list().crash(FailureKind.MEMORY)
    assert (waits(script), "packtrain plan" in str(script.state.error)) == ([], True)


def test_an_error_on_several_nodes_is_not_tried_again():
    script = Script("abc").report("idle").list().fail(FailureKind.ERROR, 0)
    assert script.crash(FailureKind.ERROR).state.error


@pytest.mark.parametrize(
    ("nodes", "replicas", "slowdowns", "left"),
    [
        ("abc", (1, 3), {"b": 2.0}, "ac"),
        ("abc", (1, 3), {"b": 1.6}, "abc"),  # 6 samples each without it, against 4 that take as long as 6.4
        ("abc", (3, 3), {"b": 9.0}, "abc"),
        ("abcd", (3, 3), {"b": 1.6}, "acd"),
        ("abcd", (1, 4), {"b": 3.0, "c": 2.9}, "ad"),
    ],
)
def test_a_lasting_straggler_is_set_aside_if_the_run_is_faster_without_it(nodes, replicas, slowdowns, left):
    script = Script(nodes, replicas).train().tell(events.StragglersSeen(slowdowns)).wait(0).wait(29)
    assert not waits(script)
    if script.wait(2).report("running").did(actions.FinishIteration):
        script.report("finished").report("idle")
    assert ("".join(script.state.placed_nodes), script.did(actions.RecordFault)) == (left, [])


def test_a_straggler_gives_way_to_a_spare_node_that_nothing_is_known_of_yet():
    script = Script("a", (1, 1)).train().change("b", agent=Agent.NONE, preparing=False, facts={}, kind=None)
    assert waits(script.tell(events.StragglersSeen({"a": 2.0})).wait(0).wait(31)) == [("a", 60)]


def test_a_slow_node_is_taken_back_when_the_run_would_otherwise_wait():
    script = Script().train().tell(events.StragglersSeen({"b": 9})).wait(0).wait(31)
    script.report("finished").report("idle").report("idle").list(7).report("running")
    assert script.state.placed_nodes == ("a",)
    assert script.change("a", draining=True).report("finished").report("idle").state.placed_nodes == ("b",)


def test_a_killed_node_is_not_waited_for_and_a_slow_one_is():
    killed, slow = (Script().train().fail(FailureKind.COLLECTIVE, 0).report("idle", without="b") for _ in range(2))
    assert killed.change("b", agent=Agent.NONE, lost_an_agent=True).wait(1).state.lifecycle == Lifecycle.JUDGING
    assert slow.wait(4).state.lifecycle == Lifecycle.STOPPING_RANKS


def test_second_copies_go_where_there_is_memory_and_a_small_head_turns_nothing_off():
    script = Script("ab", state_bytes=38 * GIB).change("head", free_memory=32 * GIB)
    script.change("a", free_memory=1000 * GIB).change("b", free_memory=1000 * GIB).train()
    assert script.state.partners == {"a": ("b",), "b": ("a",)}
    assert script.change("b", draining=True).state.partners == {"b": ("a",)}
    assert script.did(actions.RecordNoPartner) == [actions.RecordNoPartner("a")]
    script.report("finished").report("idle").report("idle").list(7)
    assert [(start.take_snapshots, start.partners) for start in script.did(actions.StartRanks)] == [(True, {})]
    script.report("running").change("c", room=0, free_room=0, free_memory=200 * GIB)
    assert script.state.partners == {"a": ("c",)}


def test_a_drain_takes_a_checkpoint_where_no_node_has_the_memory_for_the_snapshot():
    script = Script("a", state_bytes=38 * GIB).change("a", free_memory=1000 * GIB).train().change("a", draining=True)
    assert script.did(actions.FinishIteration)[0].finish == Finish(checkpoint=True)


def test_faults_are_handled_while_the_storage_is_away():
    script = Script().train().tell(events.StorageSeen(11, 0), events.ProgressSeen(7, 7, 5, 6)).wait(0.1).crash()
    assert script.did(actions.StartRanks)[0].snapshot.iteration == 7
    script.tell(events.StorageSeen(0, 0)).wait(0.1)
    assert [action.away for action in script.did(actions.RecordStorage)] == [True, False]


def test_without_a_snapshot_the_run_waits_for_the_storage_and_its_errors_are_not_counted():
    script = Script().train().tell(events.StorageSeen(11, 0))
    for _ in range(10):
        script.crash(FailureKind.TRANSIENT)
    assert (script.state.error, waits(script)) == (None, [])
    script.fail(FailureKind.CRASH).report("idle").list().list().wait(600)
    assert script.state.lifecycle == Lifecycle.WAITING_FOR_STORAGE
    assert script.tell(events.StorageSeen(0, 0)).wait(0.1).list().did(actions.StartRanks)[-1].snapshot is None


@pytest.mark.parametrize("seen", [events.StorageSeen(1801, 0), events.StorageSeen(60, MAX_BACKLOG_BYTES + 1)])
def test_past_its_limit_in_time_or_memory_an_outage_ends_the_run(seen):
    assert Script().train().tell(seen).wait(0.1).done == [actions.GiveUpOnStorage()]


def test_a_last_checkpoint_that_is_on_its_way_starts_no_ranks():
    script = Script().train().tell(events.ProgressSeen(1000, 1000, 5, 1000)).report("finished").report("idle")
    assert (script.done[-1], script.did(actions.StartRanks)) == (actions.End(None), [])


def test_a_snapshot_whose_holder_died_while_saving_it_is_saved_from_its_other_copy():
    script = Script().train().tell(events.StopRequested("SIGTERM was received")).wait(0.1).crash()
    script.tell(events.SnapshotSaved()).list(7, without="a")
    assert [set(action.holders.values()) for action in script.did(actions.SaveSnapshot)][-1] == {"b", "head"}


def test_a_draining_head_takes_a_checkpoint_and_does_not_call_the_run_a_success():
    script = Script().train().change("head", draining=True)
    assert script.did(actions.FinishIteration)[0].finish == Finish(checkpoint=True)
    script.tell(events.ProgressSeen(8, 8, 8)).report("finished").report("idle")
    assert "the driver's node is draining" in str(script.done[-1].error)
    assert isinstance(script.done[-1].error, HeadDraining)


def test_a_diverged_state_is_not_saved():
    script = Script().train().tell(events.RankFailed(1, Failure(FailureKind.DIVERGED, 0, "it diverged"))).wait(0.1)
    assert "it diverged" in str(script.report("idle").list(7).done[-1].error)


def miscomputes(script, rank, agreed):
    failure = Failure(FailureKind.MISCOMPUTED, rank, "they differ", last_update=agreed)
    return script.tell(events.RankFailed(script.state.generation, failure)).wait(0.1).report("idle").list(7)


@pytest.mark.parametrize(("agreed", "restored"), [(7, 7), (6, None)])
def test_a_node_that_computes_wrongly_goes_at_once_with_every_state_that_it_may_have_spoilt(agreed, restored):
    script = miscomputes(Script("abc").train(), 1, agreed).report("idle").list(7)
    (start,) = script.did(actions.StartRanks)
    assert ([group.node for group in start.groups], start.snapshot and start.snapshot.iteration) == (
        ["a", "c"],
        restored,
    )
    assert not script.did(actions.SetCheckpointAside)
    assert miscomputes(Script("abc").train(), 1, 4).did(actions.SetCheckpointAside)[0].iteration == 5


def test_replicas_that_differ_with_none_to_decide_end_the_run_and_save_nothing_in_doubt():
    script = miscomputes(Script().train(), None, 6).list(7)
    assert ("they differ" in str(script.did(actions.End)[0].error), script.did(actions.SaveSnapshot)) == (True, [])


def test_a_host_that_is_short_of_memory_gets_growing_pauses_and_in_the_end_advice():
    script, pauses = Script().train(), []
    killed = Failure(FailureKind.HOST_MEMORY, None, "its node ran short of memory")
    while not script.state.error:
        started = script.state.groups_started
        script.report("running", without="ab", lost=dict.fromkeys("ab", killed)).wait(15).list(7)
        pauses.append(0)
        while not script.state.error and script.state.groups_started == started:
            script.wait(1)
            pauses[-1] += 1
    assert {fault.failure.kind for fault in script.did(actions.RecordFault)} == {FailureKind.HOST_MEMORY}
    assert (len(pauses), pauses[-2] > 8, waits(script)) == (6, True, [])
    assert "End what else fills that node's memory" in str(script.state.error)


def test_an_error_that_comes_again_in_new_processes_ends_the_run_and_blames_no_node():
    script = Script("abc").train().crash().report("running").tell(events.IterationTimed(1))
    script.crash(FailureKind.ERROR)
    assert (script.state.error, script.did(actions.StartRanks)[-1].keep_processes) == (None, False)
    assert ("it broke" in str(script.crash(FailureKind.ERROR).state.error), waits(script)) == (True, [])


def test_a_rank_group_that_never_reports_to_a_new_aggregator_is_a_fault():
    script = Script().train().tell(events.GroupsSeen([], {})).wait(1).wait(25)
    assert script.state.lifecycle == Lifecycle.TRAINING
    assert script.wait(6).state.failures[0].cause.startswith("rank group 1 has not answered")
