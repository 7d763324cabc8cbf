"""How the controller changes a run's shape: the groups that stay and warm up, when a change pays, what it learns."""

import pytest

from packtrain import InputError
from packtrain.elastic import actions, events
from packtrain.elastic.gathering import KEEP_SECONDS
from packtrain.elastic.holding import START_SECONDS
from packtrain.elastic.placement import Agent
from packtrain.elastic.state import Lifecycle
from packtrain.node.messages import Failure, FailureKind
from tests.support.script import FACTS, Script, no_room

KNOWN = {"agent": Agent.READY, "preparing": True, "facts": FACTS, "kind": "CPU / "}
UNKNOWN = {"agent": Agent.ANSWERING, "facts": {}, "kind": None}


def patient(*arguments, **settings):
    """A script whose ranks are never taken for hung, however much time passes."""
    return Script(*arguments, hang_timeout=1e9, **settings)


def last_start(script):
    return script.did(actions.StartRanks)[-1]


def groups_of(start):
    return {group.node: group.number for group in start.groups}


def reasons(script):
    return [action.reason for action in script.did(actions.FinishIteration)]


def seconds_until_a_change(script, limit=200):
    began = script.state.now
    while not script.state.finish and script.state.now < began + limit:
        script.wait(0.5)
    return script.state.now - began if script.state.finish else None


# Groups that stay, and groups that warm up.


@pytest.mark.parametrize("devices", [None, (1, 3)])
def test_survivors_keep_their_groups_through_a_join_a_drain_a_crash_and_a_resize(devices):
    script = patient(devices=devices).train().change("c").report("running").wait(5).reform()
    assert groups_of(last_start(script)) == {"a": 1, "b": 2, "c": 3}
    script.report("running").change("a", draining=True).reform()
    assert groups_of(last_start(script)) == {"b": 2, "c": 3}
    script.report("running").crash().report("running").tell(events.ResizeRequested(1)).wait(0.1).reform()
    assert (groups_of(last_start(script)), script.ended_on()) == ({"b": 2}, ["a", "c"])
    assert [start.keep_processes for start in script.did(actions.StartRanks)] == [True] * 4


def test_a_new_node_warms_up_while_the_others_train_and_only_then_do_they_stop():
    script = patient().train().change("c", **UNKNOWN)
    assert [action.node for action in script.did(actions.StartGroup)] == ["c"]
    script.change("c", **KNOWN).report("running", cold="c").wait(60)
    assert (reasons(script), script.state.lifecycle) == ([], Lifecycle.TRAINING)
    assert reasons(script.report("running")) == ["more nodes are ready"]


def test_after_a_fault_the_run_does_not_wait_for_a_node_that_is_still_warming_up():
    script = Script().train().change("c").fail(FailureKind.CRASH).report("idle", cold="c").list(7).list(7)
    assert (groups_of(last_start(script)), script.ended_on()) == ({"a": 1, "b": 2}, [])


def test_a_node_that_the_run_cannot_do_without_is_used_although_it_is_cold():
    script = Script(stages=2).train().change("c").change("d").change("b", draining=True)
    script.report("finished", cold="cd").report("idle", cold="cd").list(7)
    assert groups_of(last_start(script)) == {"a": 1, "c": 3}


def test_a_spare_group_never_takes_the_place_of_one_that_has_ranks():
    script = Script("cd", stages=2).train().change("a").change("b").report("running").change("b", draining=True)
    assert (script.ended_on(), reasons(script)) == (["a", "b"], [])
    assert groups_of(last_start(script.crash(node="c"))) == {"c": 1, "d": 2}


def test_a_run_that_has_lost_a_node_keeps_idle_devices_warm_for_the_next_loss():
    """The best layout for thirteen or fourteen devices uses twelve."""
    script = patient("abcdefghijklmn", devices=(1, 14)).train()
    assert len(script.state.group_nodes) == len(script.state.placement) == 12
    lost = script.state.placed_nodes[1]
    script.fail(FailureKind.COLLECTIVE, 0).report("idle", without=lost).wait(5)
    script.change(lost, agent=Agent.NONE, lost_an_agent=True).list(7, without=lost).report("idle").list(7)
    assert (len(script.report("running").state.group_nodes), len(script.state.placement)) == (13, 12)


def test_a_node_that_waits_for_the_rest_of_its_replica_keeps_its_agent():
    script = Script("abcde", stages=2, most_partners=1).report("idle").list().tell(events.ProgressSeen(7, 7, 5))
    script.report("running", replicated=7)
    assert (script.state.older_state_released, script.did(actions.EndAgent)) == (True, [])


def test_room_that_would_only_move_the_ranks_is_not_taken():
    script = Script(replicas=(2, 2)).train().change("a", room=2, free_room=2).wait(5)
    assert script.done == []


@pytest.mark.parametrize("dies", [True, False])
def test_a_group_that_cannot_warm_up_is_no_fault_and_keeps_no_other_node_out_for_long(dies):
    script = patient(replicas=(1, 4)).train().change("c").change("d")
    for _ in range(3 if dies else 1):
        script.wait(6).report("running", cold="c", lost=no_room("c" * dies))
    script.wait(0 if dies else START_SECONDS + 1).wait(6).report("running").wait(2).reform()
    assert ("".join(groups_of(last_start(script))), script.did(actions.RecordFault)) == ("abd", [])
    assert [(each.node, each.cause) for each in script.did(actions.RecordSetAside)] == [
        ("c", "its rank groups do not start")
    ]


def test_a_node_that_another_run_takes_during_its_warm_up_is_let_go():
    script = Script().train().change("c").change("c", free_room=0).wait(5)
    assert (script.ended_on(), reasons(script), script.did(actions.RecordFault)) == (["c"], [], [])


def test_a_run_that_waits_keeps_its_processes_for_a_while_unless_another_run_uses_the_cluster():
    def waiting():
        script = Script(replicas=(2, 2)).train().change("b", draining=True).reform()
        return script.tell(events.ProgressSeen(7, 7, 7), events.SnapshotSaved()).wait(KEEP_SECONDS - 5)

    assert groups_of(last_start(waiting().change("c").report("idle").list(7))) == {"a": 1, "c": 3}
    assert waiting().wait(10).ended_on() == ["b", "a"]
    assert waiting().change("c", free_room=0).ended_on() == ["b", "a"]


# When a change pays.


def test_the_longer_the_pause_and_the_smaller_the_gain_the_longer_a_join_waits():
    def wait_for(nodes, joining, pause):
        script = patient(nodes, devices=(1, 12)).train(start_seconds=pause)
        return seconds_until_a_change(script.change(joining).report("running"))

    # A second device saves about half of each second, and a fourth saves a quarter.
    assert wait_for("a", "b", pause=5) == pytest.approx(10, rel=0.2)
    assert wait_for("a", "b", pause=20) == pytest.approx(40, rel=0.2)
    assert wait_for("abc", "d", pause=20) == pytest.approx(80, rel=0.2)


def test_a_stated_layout_takes_a_further_replica_at_once_whatever_the_pause():
    assert seconds_until_a_change(patient().train(start_seconds=20).change("c").report("running")) < 1.5


def test_nodes_that_arrive_one_after_another_join_together():
    script = patient("abc", devices=(1, 12)).train(start_seconds=20)
    for name in "def":
        script.change(name).report("running", cold=name).wait(5).report("running").wait(5)
    assert seconds_until_a_change(script) < 40
    assert (reasons(script), len(last_start(script.reform()).groups)) == (["more nodes are ready"], 6)


def test_a_node_that_never_gets_ready_delays_a_join_but_does_not_prevent_it():
    script = patient("a", devices=(1, 12)).train(start_seconds=5).change("c", **UNKNOWN)
    assert seconds_until_a_change(script.change("b").report("running", cold="c")) == pytest.approx(30, rel=0.2)


def test_a_run_that_is_nearly_done_keeps_its_shape():
    script = patient("a", devices=(1, 2), iterations=40).train(start_seconds=20).iterate(2)
    assert seconds_until_a_change(script.change("b").report("running")) is None


def test_a_join_lets_the_checkpoint_that_is_being_written_finish_first():
    script = patient("a", devices=(1, 2), checkpoint_interval=10, state_bytes=1 << 32)  # it takes 20 s to write
    script.train(5, 5).iterate(2).change("b").report("running").iterate(10)
    assert (len(script.did(actions.RequestCheckpoint)), reasons(script)) == (1, [])
    assert reasons(script.tell(events.ProgressSeen(17, 17, 7)).wait(0.1)) == ["more nodes are ready"]


def test_a_resize_counts_devices_and_does_not_wait_for_its_gain():
    script = patient("abcdef", devices=(1, 3), stages=2).train(start_seconds=20)
    assert reasons(script.tell(events.ResizeRequested(3)).wait(0.1)) == ["a resize to 4 devices was requested"]
    assert last_start(script.reform()).shape.choice.layout.world_size == 4
    script.wait(20).report("running").tell(events.ResizeRequested(6)).wait(0.1).report("running").wait(1.1)
    assert last_start(script.reform()).shape.choice.layout.world_size == 6


def test_a_resize_to_the_present_size_is_forgotten():
    script = patient().train().tell(events.ResizeRequested(2)).wait(0.1)
    assert (script.state.resize_requested, reasons(script)) == (None, [])


# What the run learns.


def test_measured_times_correct_the_speed_model_and_are_stored_once():
    script = patient(devices=(1, 3)).train().iterate(4, seconds=7)
    assert not script.did(actions.StoreLessons)
    (stored,) = script.iterate(60, seconds=7).did(actions.StoreLessons)
    shape = script.state.shape
    assert script.state.chooser.seconds(shape.choice, shape.devices, stored.lessons) == pytest.approx(7, rel=0.02)


def test_nothing_is_learned_from_a_stated_layout_a_straggler_or_another_batch():
    assert not patient().train().iterate(9).did(actions.StoreLessons)
    script = patient(devices=(2, 2)).train().tell(events.StragglersSeen({"b": 1.8})).iterate(9)
    assert not script.did(actions.StoreLessons)
    script = patient(devices=(2, 2)).train().tell(*[events.IterationTimed(3, is_typical=False)] * 9).wait(1)
    assert not script.did(actions.StoreLessons)


@pytest.mark.parametrize("devices", [None, (2, 2)])
def test_running_out_of_memory_takes_leaner_settings_until_none_is_left(devices):
    script = Script(replicas=(2, 2), devices=devices, micro_size="auto").train()
    choices = []
    while not script.state.error:
        assert len(choices) < 20
        choices.append(script.state.shape.choice)
        script.report("running").tell(events.IterationTimed(1)).crash(FailureKind.MEMORY, script.state.placed_nodes[0])
    assert len(set(choices)) == len(choices) > 2
    assert choices[-1].micro_size == 1
    assert [len(each.lessons.shortages) for each in script.did(actions.StoreLessons)] == [*range(1, len(choices))]
    assert [each.fatal for each in script.did(actions.RecordFault)] == [False] * (len(choices) - 1) + [True]
    assert not any(start.keep_processes for start in script.did(actions.StartRanks))
    assert "`packtrain plan` lists" in str(script.state.error)


@pytest.mark.parametrize("kind", [FailureKind.ERROR, FailureKind.MEMORY])
@pytest.mark.parametrize("iterations", [0, 2])
def test_a_failure_in_kept_processes_is_tried_once_more_in_new_ones(kind, iterations):
    script = Script(replicas=(2, 2)).train().crash().report("running").iterate(iterations).crash(kind)
    assert (script.state.error, last_start(script).keep_processes, script.ended_on()) == (None, False, [])
    assert "it broke" in str(script.crash(kind).state.error)


def test_kept_processes_that_run_out_of_memory_at_once_teach_no_lesson():
    script = Script(micro_size="auto").train().crash().crash(FailureKind.MEMORY)
    first, second = script.did(actions.StartRanks)
    assert (first.shape, script.did(actions.StoreLessons)) == (second.shape, [])


def test_a_group_that_is_lost_meanwhile_does_not_bring_suspect_processes_back():
    script = Script().train().crash().fail(FailureKind.ERROR).report("idle", without="b").wait(6).list(7)
    script.report("idle", lost={"b": Failure(FailureKind.GROUP, None, "lost", node="b")}).wait(0.1)
    assert not last_start(script.report("idle").list(7)).keep_processes


def test_an_error_in_the_users_code_has_no_excuse():
    script = Script().train().crash().fail(FailureKind.ERROR, is_the_users=True).report("idle").list(7)
    assert "it broke" in str(script.state.error)


def test_a_second_fault_without_progress_gets_new_processes():
    script = Script("abc").train().crash().crash(node="c")
    assert [start.keep_processes for start in script.did(actions.StartRanks)] == [True, False]


# Which devices the run takes.


def test_where_no_layout_fits_the_run_waits_for_more_devices_or_says_that_none_can_come():
    small = {name: {"memory": 1 << 20} for name in "ab"}
    (waiting,) = Script(devices=(1, 3), described=small).did(actions.RecordWaiting)
    assert "no layout fits 2 devices" in waiting.reason
    (end,) = Script(devices=(1, 2), described=small).did(actions.End)
    assert (type(end.error), "`packtrain plan` says" in str(end.error)) == (InputError, True)
    assert not Script(devices=(1, 2), described=small, autoscaled=True).did(actions.End)


KINDS = {name: {"kind": f"{kind} / "} for name, kind in zip("abc", ("A100", "H100", "H100"), strict=True)}


@pytest.mark.parametrize(("exact", "earlier", "nodes"), [(False, None, "abc"), (True, None, "bc"), (True, "A100", "a")])
def test_an_exact_run_starts_on_the_kind_of_device_that_it_had_or_else_on_the_commonest(exact, earlier, nodes):
    script = Script("abc", described=KINDS, keeps_to_one_kind=exact, earlier_kind=earlier).train()
    assert "".join(script.state.placed_nodes) == nodes


def test_an_exact_run_looks_at_further_nodes_for_its_earlier_kind():
    described = {"a": KINDS["a"], "b": UNKNOWN | {"preparing": False}}
    script = Script(replicas=(1, 1), described=described, keeps_to_one_kind=True, earlier_kind="H100")
    assert actions.StartAgent("b", prepare=True) in script.done
    assert script.change("b", **KNOWN | KINDS["b"]).train().state.placed_nodes == ("b",)


def test_an_exact_run_never_takes_another_kind_even_if_it_must_wait():
    script = patient("abc", described=KINDS, keeps_to_one_kind=True).train().change("d", kind="A100 / ").wait(9)
    assert (script.did(actions.StartGroup), reasons(script)) == ([], [])
    script.change("b", draining=True).change("c", draining=True).reform()
    assert (script.did(actions.StartRanks), len(script.did(actions.RecordWaiting))) == ([], 1)
