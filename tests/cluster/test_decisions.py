"""The driver's decisions that need no cluster."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from packtrain.cluster.placement import choose_nodes, choose_peers
from packtrain.cluster.protocol import GroupStatus, RankStatus
from packtrain.cluster.watchdog import Retries, Watchdog, root_cause
from packtrain.engine.messages import Beat, Failure


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(0, 4)), st.integers(1, 6), st.integers(1, 3))
def test_a_placement_is_as_many_whole_replicas_as_fit(capacity, replicas, stages):
    nodes = choose_nodes(capacity, {}, replicas, stages)
    assert len(nodes) == min(replicas, sum(capacity.values()) // stages) * stages
    assert Counter(nodes) <= Counter(capacity)


def test_nodes_in_use_are_kept():
    assert choose_nodes({"a": 4, "b": 1}, {"b": 1}, 2, 1) == ("a", "b")


def test_a_second_copy_goes_to_another_node_that_is_staying():
    assert choose_peers(["a", "a", "b", "c"], ["head"], {"b"}) == {"a": "c", "b": "c", "c": "a"}
    assert choose_peers(["a"], ["a", "head"], set()) == {"a": "head"}
    assert choose_peers(["a"], ["a"], set()) == {}


def group(phase="training", steps=5, **second):
    ranks = {
        0: RankStatus(10, Beat(phase, steps, True, "all_reduce")),
        1: RankStatus(11, Beat(phase, steps, False, "f"), **second),
    }
    return [GroupStatus(1, 0, "a", 9, ("", 0), None, (), 1, "running", ranks)]


def watchdog(seconds):
    dog = Watchdog("auto")
    dog.saw_iteration(seconds, now=0)
    return dog


def test_the_time_out_follows_the_runs_own_iterations_and_names_the_rank_that_others_wait_for():
    dog = watchdog(20)
    assert [dog.check(group(), now) for now in (0, 99)] == [None, None]
    assert dog.check(group(steps=6), 150) is None
    assert dog.check(group(steps=6), 251) == Failure("hang", 1, "nothing has advanced for 101 s, and it is in f")


def test_a_long_compile_save_or_evaluation_is_no_hang_but_a_stopped_process_is():
    for phase in ("starting", "first iteration", "compiling", "saving", "validating"):
        dog = watchdog(1)
        assert [dog.check(group(phase, silent_s=60), now) for now in (0, 1000)] == [None, None]
        assert dog.check(group(phase, silent_s=11, stopped=True), 1001).rank == 1


def test_the_cause_is_blamed_and_not_the_collectives_that_it_broke():
    assert root_cause([Failure("peer", 0, ""), Failure("crash", 3, ""), Failure("peer", 1, "")]).rank == 3


def test_the_first_cause_is_kept():
    assert root_cause([Failure("memory", 1, ""), Failure("group", None, "")]).kind == "memory"
    aborted = [Failure("device", 2, "ECC"), Failure("crash", 2, "SIGABRT"), Failure("crash", 0, "SIGABRT")]
    assert root_cause(aborted) == aborted[0]


def test_of_ranks_whose_hosts_all_block_the_one_whose_gpu_waits_for_no_other_is_named():
    def blamed(*beats):
        ranks = {rank: RankStatus(10, beat) for rank, beat in enumerate(beats)}
        groups, dog = [GroupStatus(1, 0, "a", 9, ("", 0), None, (), 1, "running", ranks)], watchdog(1)
        return dog.check(groups, 0) or dog.check(groups, 11)

    waiting, in_kernel = Beat("training", 3, True, "read"), Beat("training", 5, False, "read", device_busy=True)
    assert blamed(waiting, in_kernel).rank == 1
    assert "its GPU is not finishing" in blamed(waiting, in_kernel).cause
    assert blamed(waiting, in_kernel, Beat("training", 6, False, "f")).rank == 2


def test_ranks_that_cannot_connect_get_one_more_try():
    retries, failure = Retries(), Failure("network", 0, "the data group did not connect")
    assert [bool(retries.verdict(failure, 0)) for _ in range(2)] == [False, True]


def test_a_run_that_advances_never_runs_out_of_retries_and_one_that_does_not_ends_soon():
    retries, crash = Retries(), Failure("crash", 2, "it died")
    assert not any(retries.verdict(crash, furthest) for furthest in range(1000))
    assert [bool(retries.verdict(crash, 999)) for _ in range(5)] == [False] * 4 + [True]
    assert "smaller batch.micro_size" in Retries().verdict(Failure("memory", 0, "out of memory"), 5)
